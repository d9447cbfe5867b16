import json
import math
import pickle

import pytest
from analysis.toy import KIB, MIB, check, config, lengths


def value(formula, **shape):
    return sum(term.bytes * math.prod(shape[name] for name in term.factors) for term in formula.terms)


def test_the_tree_and_the_tensors_add_up_to_the_peak():
    result = check(config(), details=True)
    tree = result.details.module_tree
    assert tree.bytes == sum(child.bytes for child in tree.children) == result.peak_allocated_bytes
    assert [child.name for child in tree.children] == ["layers", "head"]
    assert (tree.children[0].children[0].path, tree.children[0].children[0].bytes) == ("layers.0", 112 * MIB)
    tensors = result.details.largest_tensors
    assert sum(tensor.bytes * tensor.count for tensor in tensors) == result.peak_allocated_bytes
    assert ([8, 64], "toy.py:7") in [(tensor.shape, tensor.line) for tensor in tensors]


def test_the_formula_holds_across_its_range():
    job = {"square": KIB, "width": 128 * KIB}
    roomy = {"gpu.memory": "900GiB"}
    formula = check(config(roomy, **job), details=True).details.formula
    assert formula.text == "320.00 MiB + 528.00 KiB × batch × frames + 1.00 KiB × batch × frames²"
    for name, key in (("batch", "batch_size"), ("frames", "dims.frames")):
        low, high = formula.ranges[name]
        assert 1 < low < formula.at[name] < high
        for end in (low, high):
            peak = check(config({**roomy, key: end}, **job)).peak_allocated_bytes
            assert value(formula, **{**formula.at, name: end}) == pytest.approx(peak, rel=formula.tolerance + 0.005)


def test_the_timelines_reach_the_peak_and_the_histogram_holds_every_sample(tmp_path):
    result = check(
        config({**lengths(tmp_path, [1 + index % 97 for index in range(2000)]), "batch_size": 2}), details=True
    )
    run, step, (histogram,) = result.details.run_timeline, result.details.step_timeline, result.details.histograms
    assert max(point.allocated_bytes for point in run) == result.peak_allocated_bytes
    assert max(point.reserved_bytes for point in run) == result.peak_reserved_bytes
    assert run[0].index == 0
    assert len(run) < result.run.steps
    assert max(map(sum, zip(*step.categories.values(), strict=True))) == result.peak_allocated_bytes
    assert list(dict.fromkeys(step.phases)) == ["forward", "loss", "backward", "optimizer"]
    assert (sum(histogram.counts), histogram.edges[0], len(histogram.edges)) == (2000, 1, len(histogram.counts) + 1)
    assert histogram.edges[-1] > 97
    assert json.loads(json.dumps(result.to_dict(details=True)))["details"]["formula"]
    assert "details" not in result.to_dict()


@pytest.mark.parametrize("overrides", [{}, {"gpu.memory": "300MiB"}, {"gpu.allocator": "expandable_segments:True"}])
def test_the_snapshot_runs_back_from_its_segments_through_the_peak(overrides):
    result = check(config(overrides), details=True)
    snapshot = pickle.loads(pickle.dumps(result.details.snapshot))
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"] if block["state"] != "inactive"]
    alive, highest = {block["address"]: block["requested_size"] for block in blocks}, 0
    assert all(block["frames"][0]["filename"] == "toy.py" for block in blocks)
    for event in reversed(snapshot["device_traces"][0]):
        if event["action"] == "alloc":
            assert alive.pop(event["addr"]) == event["size"]
            assert event["frames"][0]["line"] == 7
        elif event["action"] == "free_completed":
            alive[event["addr"]] = event["size"]
        highest = max(highest, sum(alive.values()))
    assert highest == result.peak_allocated_bytes
