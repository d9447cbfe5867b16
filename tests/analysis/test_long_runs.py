import random

import numpy as np
import pytest
from analysis.toy import check, config, lengths

from oomcheck.analysis.replay import sequence
from oomcheck.analysis.schedule import planner
from oomcheck.analysis.schedule.planner import choose_steps


@pytest.fixture
def small_budget(monkeypatch):
    return lambda: monkeypatch.setattr(planner, "EVENT_BUDGET", 30_000)


def test_the_chosen_steps_hold_the_heaviest_and_the_first_to_overflow():
    peaks = np.random.default_rng(0).uniform(0, 100, 50_000)
    peaks[[20_000, 40_000]] = 150, 900
    chosen = choose_steps(peaks, 200, [120], [777])
    assert {0, 777, 19_999, 20_000, 39_999, 40_000, 49_999} <= set(chosen)
    assert len(chosen) == 200
    assert list(choose_steps(peaks[:200], 200, [120])) == list(range(200))


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("sampler", ["sequential", "sorted", "shuffled"])
def test_a_partial_replay_finds_the_one_long_clip(tmp_path, small_budget, sampler, accumulation):
    rng = random.Random(1)
    values = [rng.randint(10, 100) for _ in range(6000)]
    values[4321] = 700
    job = config({**lengths(tmp_path, values, sampler=sampler), "training.gradient_accumulation": accumulation})
    whole = check(job)
    small_budget()
    part = check(job)
    assert part.run.replayed_steps < 100 < whole.run.replayed_steps == whole.run.steps
    assert (part.failure.step, part.failure.sample_ids) == (whole.failure.step, whole.failure.sample_ids)
    assert part.peak_allocated_bytes == pytest.approx(whole.peak_allocated_bytes, rel=0.005)
    assert any(f"replayed {part.run.replayed_steps} of the 750" in sentence for sentence in part.assumptions)
    assert not any("replayed" in sentence for sentence in whole.assumptions)


def test_the_report_says_when_repeats_of_several_shapes_were_not_replayed(tmp_path):
    result = check(config(lengths(tmp_path, ([10] * 8 + [50] * 8) * 375, sampler="sequential")))
    assert any(f"replayed {result.run.replayed_steps} of the 750" in sentence for sentence in result.assumptions)


@pytest.mark.parametrize("accumulation", [1, 12])
@pytest.mark.parametrize("memory", [480, 500, 540, 2000])
def test_skipping_steps_that_repeat_changes_nothing(monkeypatch, accumulation, memory):
    overrides = {"training.max_steps": 48, "training.gradient_accumulation": accumulation, "gpu.memory": f"{memory}MiB"}
    skipping = check(config(overrides))
    monkeypatch.setattr(sequence, "_repeats", lambda *_: 0)
    assert check(config(overrides)) == skipping
