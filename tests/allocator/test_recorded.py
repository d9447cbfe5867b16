"""The replica against PyTorch's allocator, on sequences that `tools.reference.allocator.record` ran on the mock GPU."""

import gzip
import json
from itertools import pairwise
from pathlib import Path

import pytest

from oomcheck.allocator import CachingAllocator, OutOfMemory, parse_settings
from tools.reference.allocator.layout import layout_checksum

RECORDED = json.loads(gzip.decompress(Path(__file__).with_name("recorded.json.gz").read_bytes()))
MIB = 1 << 20
SIZE, FAILED, RESERVED, RETRIES = 1, 3, 5, 6


@pytest.mark.parametrize("name", RECORDED)
def test_agrees_block_for_block(name):
    scenario = RECORDED[name]
    settings = parse_settings(scenario["settings"], scenario["fraction"])
    allocator, blocks = CachingAllocator(scenario["capacity_mib"] * MIB, settings), {}
    for step, (slot, size, stream, *expected) in enumerate(scenario["rows"]):
        failed = ""
        if slot < 0:
            allocator.empty_cache()
        elif not size:
            allocator.free(blocks.pop(slot))
        else:
            try:
                blocks[slot] = allocator.malloc(size, stream)
            except OutOfMemory as error:
                failed = f"{error.request_bytes / MIB:.2f} MiB"
        layout = layout_checksum(allocator.segments(), {block.address: slot for slot, block in blocks.items()})
        assert [failed, allocator.allocated, allocator.reserved, allocator.retries, layout] == expected, f"step {step}"


@pytest.mark.parametrize("name", sorted(RECORDED.keys() - {"roomy"}))
def test_recording_holds_failures_and_a_release_that_lets_a_request_through(name):
    rows = RECORDED[name]["rows"]
    assert any(row[FAILED] for row in rows)
    granted = [(last, row) for last, row in pairwise(rows) if row[SIZE] and not row[FAILED]]
    # A retry may reserve more than it released, and a release of oversize blocks counts as no retry.
    assert any(row[RETRIES] > last[RETRIES] or row[RESERVED] < last[RESERVED] for last, row in granted)
