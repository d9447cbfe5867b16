"""Replays allocator snapshots from real cards through the replica, and compares the address of every block.

Usage: PYTHON -m tools.reference.allocator.follow FILE.json.gz...

A file holds `events`, each `[action, address, size, stream, operator]`, with `initial_segments` and `final_segments`.
Files of another `kind` than `snapshot` have no segments and are skipped. Exits 1 at any disagreement.
"""

import argparse
import gzip
import json
import sys
from collections import deque
from pathlib import Path
from typing import Any

from oomcheck.allocator import AllocatorSettings, Block, CachingAllocator
from oomcheck.allocator.blocks import ALLOCATED


class Disagreement(Exception):
    """The replica did not do what the card's allocator did."""


class Follower(CachingAllocator):
    """Puts each segment where the driver put it, since older releases break ties by address."""

    def __init__(self, segments: list[dict[str, Any]]) -> None:
        super().__init__(None, AllocatorSettings())
        self.addresses: deque[int] = deque()
        self.live: dict[int, Block] = {}
        for segment in segments:
            self._restore(segment)

    def place(self, size: int) -> int:
        if not self.addresses:
            raise Disagreement(f"the replica takes a segment of {size} bytes, and the card took none")
        return self.addresses.popleft()

    def _restore(self, segment: dict[str, Any]) -> None:
        pool = self.pool(segment["stream"], small=segment["pool"] == "small")
        self.addresses.append(segment["addr"])
        rest = self.new_segment(pool, segment["size"])
        for address, size, requested, *_ in sorted(segment["blocks"]):
            if rest is None:
                raise Disagreement(f"the blocks of segment {segment['addr']} overrun it")
            if address > rest.address:
                gap, rest = rest, rest.split(address - rest.address)
                pool.add(gap, 0)
            block, rest = rest, rest.split(size) if size < rest.size else None
            block.state, block.requested, self.live[address] = ALLOCATED, requested, block
            self.allocated += size
        if rest:
            pool.add(rest, 0)


def follow(recording: dict[str, Any]) -> int:
    """Returns the number of allocations."""
    allocator, count = Follower(recording["initial_segments"]), 0
    for index, (action, address, size, stream, _) in enumerate(recording["events"]):
        if action == "segment_alloc":
            allocator.addresses.append(address)
        elif action == "segment_free":  # the card's capacity is not on record, so the release is taken as given
            allocator.empty_cache()
        elif action == "free_completed":
            allocator.free(allocator.live.pop(address))
        elif action == "alloc":
            allocator.live[address] = block = allocator.malloc(size, stream)
            count += 1
            if block.address != address:
                raise Disagreement(f"event {index}: {size} bytes are put at {block.address}, not at {address}")
    final = sorted((segment["addr"], segment["size"]) for segment in recording["final_segments"])
    if final != [(segment["address"], segment["total_size"]) for segment in allocator.segments()]:
        raise Disagreement("the final segments differ")
    blocks = {block[0]: block[1] for segment in recording["final_segments"] for block in segment["blocks"]}
    if blocks != {address: block.size for address, block in allocator.live.items()}:
        raise Disagreement("the final blocks differ")
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    counts, misses = [], 0
    for path in parser.parse_args().files:
        recording = json.loads(gzip.decompress(path.read_bytes()))
        if recording["kind"] != "snapshot":
            continue
        try:
            counts.append(follow(recording))
            print(f"ok   {path.name:42} {counts[-1]} allocations")
        except Disagreement as error:
            misses += 1
            print(f"MISS {path.name:42} {error}")
    print(f"{len(counts)} of {len(counts) + misses} snapshots agree, in all {sum(counts)} allocations")
    sys.exit(bool(misses) or not counts)


if __name__ == "__main__":
    main()
