"""A checksum of an allocator's state that does not depend on where the driver put the segments."""

import zlib
from collections.abc import Mapping
from typing import Any


def layout_checksum(segments: list[dict[str, Any]], slots: Mapping[int, int]) -> int:
    """Covers the size and order of the blocks in each segment, and which tensor is in which.

    `segments` is as in a memory snapshot, and `slots` numbers the live tensors by address.
    """
    layout = sorted(
        (segment["segment_type"], [(block["size"], slots.get(block["address"], -1)) for block in segment["blocks"]])
        for segment in segments
    )
    return zlib.crc32(repr(layout).encode())
