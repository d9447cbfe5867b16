"""The allocator's state in the form of `torch.cuda.memory._snapshot()["segments"]`."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from oomcheck.allocator.blocks import ALLOCATED, UNMAPPED, Block, Pool


def describe_segments(pools: Iterable[Pool], expandable: bool) -> list[dict[str, Any]]:
    """The pools' segments by address. Each mapped run of an expandable segment counts as one, as it does in PyTorch."""
    segments = [
        _describe(list(run), expandable)
        for pool in pools
        for head in pool.heads.values()
        for is_gap, run in groupby(_chain(head), lambda block: block.state == UNMAPPED)
        if not is_gap
    ]
    return sorted(segments, key=lambda segment: segment["address"])


def _chain(block: Block | None) -> Iterator[Block]:
    while block:
        yield block
        block = block.next


def _describe(blocks: list[Block], expandable: bool) -> dict[str, Any]:
    live = [block for block in blocks if block.state == ALLOCATED]
    pool, allocated = blocks[0].pool, sum(block.size for block in live)
    return {
        "device": 0,
        "address": blocks[0].address,
        "total_size": sum(block.size for block in blocks),
        "allocated_size": allocated,
        "active_size": allocated,
        "requested_size": sum(block.requested for block in live),
        "stream": pool.stream,
        "segment_type": "small" if pool.small else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": expandable,
        "frames": [],
        "blocks": [
            {
                "address": block.address,
                "size": block.size,
                "requested_size": block.requested if block.state == ALLOCATED else 0,
                "state": "active_allocated" if block.state == ALLOCATED else "inactive",
                "frames": [],
            }
            for block in blocks
        ],
    }
