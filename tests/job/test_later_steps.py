"""A config whose job changes as it runs is rehearsed like a script."""

from pathlib import Path

import pytest
from checking import GIB, MIB, assumes, checked

MODELS = Path(__file__).with_name("changing_models.py")
SMALL_CARD = {"gpu.memory": "512MiB", "gpu.overhead": "0MiB"}


def job(model, overrides=None, **options):
    config = {
        "model": {"factory": f"{MODELS}:{model}"},
        "inputs": {"x": {"shape": ["batch", 64]}},
        "batch_size": 8,
        "training": {"max_steps": 5000},
        "gpu": "a100-80gb",
    }
    return checked(config, overrides, **options)


@pytest.mark.parametrize("model", ["OwnCounter", "ClassCounter", "ClosureCounter", "IteratorCounter"])
def test_a_counter_is_followed_wherever_it_is_kept(model):
    result = job(model, SMALL_CARD)
    assert (result.verdict, result.failure.step) == ("oom", 3000)
    assert job(model, {**SMALL_CARD, "training.max_steps": 2999}).verdict == "fits"


@pytest.mark.parametrize(
    "overrides",
    [
        {"distributed": {"strategy": "ddp", "world_size": 4}},
        {"distributed": {"strategy": "fsdp", "world_size": 4, "wrap": ["Block"]}},
        {"distributed": {"strategy": "fsdp1", "world_size": 4, "wrap": ["Block"]}},
        {"distributed": {"strategy": "zero2", "world_size": 4, "reduce_bucket_size": 1e6}},
        {"distributed": {"strategy": "zero3", "world_size": 4, "reduce_bucket_size": 1e6}},
        {"training.precision": "fp16", "training.gradient_accumulation": 4},
        {"evaluation": {"data": {"count": 20}, "keep_outputs": True}},
    ],
    ids=str,
)
def test_a_rehearsal_adds_the_late_peak_to_what_the_steady_job_holds(overrides):
    steady, late = job("Base", overrides), job("OwnCounter", overrides)
    assert (late.verdict, late.doubts) == ("fits", [])
    held = late.peak_allocated_bytes - GIB  # in the forward pass, which need not be where the steady job peaks
    assert steady.breakdown["parameters"] < held <= steady.peak_allocated_bytes


@pytest.mark.parametrize("accumulation", [1, 8])
def test_a_leak_that_the_run_outlasts_counts_for_each_batch(accumulation):
    keys = {"training.gradient_accumulation": accumulation, "training.max_steps": 2000}
    steady, result = job("Base", keys), job("Keeps", keys)
    assert (result.verdict, result.leak.overflow_step) == ("fits", None)
    assert result.leak.bytes_per_update == accumulation * MIB
    added = result.peak_allocated_bytes - steady.peak_allocated_bytes
    assert added == pytest.approx(result.run.steps * MIB, rel=0.001)


def test_a_leak_fails_at_the_same_step_with_a_jump_as_without():
    card = {"gpu.memory": "1500MiB", "gpu.overhead": "0MiB"}
    jumped, whole = job("Keeps", card), job("Keeps", {**card, "rehearse": "all", "training.max_steps": 1600})
    assert jumped.failure.step == jumped.leak.overflow_step == whole.failure.step
    assert "changing_models.py" in jumped.reason


def test_a_pile_with_a_cap_stops_there():
    steady, result = job("Base"), job("Keeps", {"model.args": {"most": 700}})
    assert result.peak_allocated_bytes - steady.peak_allocated_bytes == pytest.approx(700 * MIB, rel=0.01)


def test_an_evaluation_that_changes_nothing_needs_no_rehearsal():
    keys = {"evaluation": {"data": {"count": 20}}}
    assert [assumes(job(model, keys), "was rehearsed") for model in ("Base", "OwnCounter")] == [False, True]


def test_what_only_the_evaluation_keeps_adds_up():
    keys = {"model.args": {"when": "evaluation"}, "evaluation": {"data": {"count": 80}, "every": 100}}
    added = job("Keeps", keys).peak_allocated_bytes - job("Base").peak_allocated_bytes
    assert added == pytest.approx(50 * 10 * MIB, rel=0.01)


def test_the_searches_of_a_rehearsed_job_end_in_time():
    result = job("OwnCounter", {**SMALL_CARD, "advice_timeout": 1e-6, "batch_size": 9}, search=True, remedies=True)
    assert result.verdict == "oom"
    assert any("ran out of time" in note for note in result.notes)
