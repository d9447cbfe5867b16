"""Runs seeded random sequences through PyTorch's allocator on the mock GPU, for the tests to replay.

Usage: tools/mockcuda/run PYTHON -m tools.reference.allocator.record

A row is a slot, a size and a stream, then what came of it: the request named by an out-of-memory error, allocated and
reserved bytes, retries, and a checksum of the layout. A size of 0 frees the slot, and a slot of -1 empties the cache.
"""

import argparse
import gzip
import json
import os
import random
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tools.mockcuda.forks import in_fork
from tools.reference.allocator.layout import layout_checksum

FIXTURE = Path(__file__).resolve().parents[3] / "tests" / "allocator" / "recorded.json.gz"
MIB = 1 << 20
EDGES = (1, 512, 513, MIB, MIB + 1, 10 * MIB - 512, 10 * MIB, 19 * MIB, 20 * MIB, 64 * MIB)
SLOTS = 70


class Scenario(NamedTuple):
    settings: str = ""
    capacity_mib: int = 900
    fraction: float | None = None
    streams: int = 1


SCENARIOS = {
    "roomy": Scenario(capacity_mib=80_000),
    "default": Scenario(),
    "streams": Scenario(streams=3),
    "fraction": Scenario(capacity_mib=1500, fraction=0.6),
    "fraction-in-text": Scenario("per_process_memory_fraction:0.6", 1500),
    "expandable": Scenario("expandable_segments:True"),
    "expandable-streams": Scenario("expandable_segments:True", streams=3),
    "expandable-fraction": Scenario("expandable_segments:True", 1500, 0.6),
    "expandable-max-split": Scenario("expandable_segments:True,max_split_size_mb:64"),
    "max-split": Scenario("max_split_size_mb:64"),
    "max-split-rounding": Scenario("max_split_size_mb:32,max_non_split_rounding_mb:60", streams=2),
    "large-segment": Scenario("large_segment_size_mb:48"),
    "divisions": Scenario("roundup_power2_divisions:4"),
    "divisions-by-size": Scenario("roundup_power2_divisions:[4:8,32:2,>:4]"),
    "collection": Scenario("garbage_collection_threshold:0.6", 1200, 0.8),
    "collection-streams": Scenario("garbage_collection_threshold:0.5,max_split_size_mb:64", 1200, 0.8, 2),
    "collection-without-fraction": Scenario("garbage_collection_threshold:0.6"),
}


def record(name: str, scenario: Scenario, steps: int) -> list[list[Any]]:
    os.environ.update(MOCKCUDA_MIB=str(scenario.capacity_mib), PYTORCH_CUDA_ALLOC_CONF=scenario.settings)
    import torch

    if scenario.fraction:
        torch.cuda.set_per_process_memory_fraction(scenario.fraction)
    streams = [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(scenario.streams - 1))]
    draw, rows = random.Random(name), []
    tensors: dict[int, torch.Tensor] = {}
    for step in range(steps):
        slot, size, stream, failed = draw.randrange(SLOTS), 0, 0, ""
        if step % 60 >= 40 and tensors:  # as in backward, most tensors go, which leaves segments to release
            slot = draw.choice(sorted(tensors))
        if draw.random() < 0.005:
            slot = -1
            torch.cuda.empty_cache()
        elif tensors.pop(slot, None) is None:
            size = draw.choice(EDGES) if draw.random() < 0.15 else int(2 ** draw.uniform(draw.choice((8, 20)), 28))
            stream = draw.randrange(scenario.streams)
            try:
                with torch.cuda.stream(streams[stream]):
                    tensors[slot] = torch.empty(size, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError as error:
                failed = re.findall(r"allocate ([\d.]+ \w+)", str(error))[0]
        layout = layout_checksum(torch.cuda.memory_snapshot(), {t.data_ptr(): slot for slot, t in tensors.items()})
        totals = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        rows.append([slot, size, stream, failed, *totals, torch.cuda.memory_stats()["num_alloc_retries"], layout])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000)
    steps, recorded = parser.parse_args().steps, {}
    for name, scenario in SCENARIOS.items():
        rows = in_fork(partial(record, name, scenario, steps), quiet=True)
        recorded[name] = {**scenario._asdict(), "rows": rows}
        print(f"{name:30} {sum(bool(row[3]) for row in rows)} failures, {rows[-1][6]} retries", flush=True)
    FIXTURE.write_bytes(gzip.compress(json.dumps(recorded, separators=(",", ":")).encode(), mtime=0))


if __name__ == "__main__":
    main()
