"""Peaks of single operators, forward and backward, against those recorded on the mock GPU."""

from tracing import jobs

from oomcheck.cuda.rules import TORCH
from tools.operators import answers

# `make operators` runs every variant and lists the few cases that differ.
DIFFER = {"uncommon/multinomial"}
if TORCH >= (2, 16):  # the first is overstated, as docs/modelled.md says, and the others are a few small blocks off
    DIFFER |= {"losses/binary_cross_entropy_logits", "norms/group", "uncommon/jvp"}
CHANGED_IN = {
    # Until then `x[:, 0]` took a slice of all rows first, whose backward pass fills a whole gradient of its own.
    (2, 9): {"matrices/mm_strided", *(f"indexing/{name}" for name in ("expand", "index_middle", "select", "slice"))},
    (2, 13): {"norms/rms", "uncommon/frozen_attention_weights"},
    (2, 14): {
        *(f"attention/{name}" for name in ("grouped", "grouped_mask", "multi_query", "three_dimensions")),
        "norms/group",
        "uncommon/frozen_encoder_narrow_heads",
    },
}
"""What the tracer follows differently before a release. An older torch is held to 2.14's answers for all the rest."""


def test_operators_have_the_peak_of_the_mock_gpu(apart):
    assert answers.PATH.exists() or TORCH < (2, 14), "record this release's answers; see tools/operators/record.py"
    changed = set().union(*(names for release, names in CHANGED_IN.items() if release > TORCH))
    recorded = [name for name, events in answers.load().items() if not isinstance(events, str)]
    peaks = apart(jobs.operator_peaks, [name for name in recorded if name.endswith(answers.TESTED)])
    assert len(peaks) > 500
    differing = {name: pair for name, pair in peaks.items() if pair[0] != pair[1] and name.split(":")[0] not in changed}
    for name, (predicted, truth) in list(differing.items()):
        # Efficient attention kept its seed and its offset on the CPU, and they are a block each.
        if TORCH < (2, 14) and "attention" in name and truth - predicted == 2 * 512:
            del differing[name]
    assert {name.partition(":")[0] for name in differing} <= DIFFER
    assert all(predicted > 0.99 * truth for predicted, truth in differing.values())
