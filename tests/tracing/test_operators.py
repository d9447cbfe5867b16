"""Peaks of single operators, forward and backward, against those recorded on the mock GPU."""

import pytest
from tracing import jobs

from oomcheck.cuda.rules import TORCH
from tools.operators import answers

# `make operators` runs every variant and lists the few cases that differ. These must not.
VARIANTS = ("float32:contiguous", "autocast:strided")
DIFFER = "uncommon/multinomial"


@pytest.mark.skipif(TORCH != (2, 14), reason="the answers were recorded with torch 2.14")
def test_operators_have_the_peak_of_the_mock_gpu(apart):
    recorded = [name for name, events in answers.load().items() if not isinstance(events, str)]
    peaks = apart(jobs.operator_peaks, [name for name in recorded if name.endswith(VARIANTS)])
    assert len(peaks) > 400
    differing = {name: pair for name, pair in peaks.items() if pair[0] != pair[1]}
    assert {name.partition(":")[0] for name in differing} <= set(DIFFER.split())
    assert all(predicted > 0.99 * truth for predicted, truth in differing.values())
