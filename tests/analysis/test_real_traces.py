"""The analysis on traces of real models. One worker and one cache serve all of these tests."""

import json
import pickle
import random
from pathlib import Path

import pytest
from analysis.toy import MIB, check, lengths

from oomcheck.config import load_config, parse_assignment
from oomcheck.result import baseline
from oomcheck.worker.cache import TraceCache
from oomcheck.worker.client import Tracer
from oomcheck.workloads.study import Study
from oomcheck.workloads.sweep import sweep

MODELS = Path(__file__).with_name("real_models.py")


@pytest.fixture(scope="module")
def tracer(tmp_path_factory):
    with Tracer(TraceCache(tmp_path_factory.mktemp("traces"))) as tracer:
        yield tracer


@pytest.fixture
def run(tracer):
    return lambda config, **options: check(config, source=tracer, **options)


@pytest.fixture
def cured(run):
    """A result whose remedies have each been run again, as the command line would get them."""

    def cured(config):
        result = run(config, search=True, remedies=True)
        for remedy in result.remedies:
            values = dict(parse_assignment(f"{key}={value}") for key, value in remedy.set.items())
            again = run(config.with_overrides(values))
            assert (again.verdict, again.peak_allocated_bytes) == ("fits", remedy.peak_allocated_bytes)
        return result

    return cured


def job(overrides=None, model="Stack"):
    base = {
        "model": {"factory": f"{MODELS}:{model}"},
        "batch_size": 32,
        "dims": {"frames": 500},
        "inputs": {"x": {"shape": ["batch", "frames", 80]}},
        "targets": {"labels": {"shape": ["batch", "frames"], "dtype": "int64"}},
        "loss": "cross_entropy",
        "gpu": {"name": "rtx-3060-ti", "memory": "1GiB", "overhead": "0MiB"},
    }
    return load_config(base, overrides)


def clips(folder, *longest, **data):
    rng = random.Random(0)
    return lengths(folder, [*(rng.randint(50, 500) for _ in range(240)), *longest], **data)


def line_of(comment):
    return f"{MODELS}:{next(at for at, line in enumerate(MODELS.read_text().splitlines(), 1) if comment in line)}"


def first_keys(result):
    return [next(iter(remedy.set)) for remedy in result.remedies]


def test_too_large_a_batch_gets_the_remedies_that_shrink_activations(run, cured):
    result = cured(job({"batch_size": 64}))
    assert first_keys(result) == ["batch_size", "training.precision", "training.gradient_checkpointing", "gpu.name"]
    assert run(job({"batch_size": result.max_safe_batch_size})).verdict == "fits"
    assert run(job({"batch_size": result.max_safe_batch_size + 1})).verdict != "fits"


def test_an_optimizer_that_overflows_is_fused(cured):
    result = cured(job({"model.args.width": 1200, "batch_size": 2, "dims.frames": 50, "gpu.memory": "850MiB"}))
    assert result.failure.phase == "optimizer"
    assert first_keys(result) == ["optimizer.args.fused", "distributed.strategy", "gpu.name"]


def test_the_long_tail_of_a_sorted_epoch_is_named_and_dropped(tmp_path, cured):
    result = cured(job({**clips(tmp_path, *[3000] * 8, sampler="sorted"), "batch_size": 8}))
    assert (result.failure.step, result.failure.dims, result.safe_length.samples_above) == (31, {"frames": 3000}, 8)
    assert set(result.failure.sample_ids) < {f"clip{index}" for index in range(240, 248)}
    assert "dims.frames.drop_above" in first_keys(result)


def test_a_clip_that_fits_only_in_the_short_last_batch_fails_in_most_orders(tmp_path, run):
    result = run(job({**clips(tmp_path, 3000), "batch_size": 16}))
    assert result.verdict == "oom"
    assert result.chance_of_failure == pytest.approx(240 / 241, abs=0.01)


def test_a_dynamic_sampler_gets_a_budget_that_fits(tmp_path, cured):
    result = cured(job(clips(tmp_path, sampler="dynamic", budget=40_000, buckets=2)))
    assert result.remedies[0].set == {"data.budget": result.safe_budget.max_safe_budget}
    short, long = result.safe_budget.buckets
    assert short.max_safe_batch_size > long.max_safe_batch_size > 0


@pytest.mark.parametrize("batch_size", [8, 64])
def test_an_evaluation_that_is_too_large_in_two_ways_gets_a_combination(tmp_path, cured, batch_size):
    data = lengths(tmp_path, [500] * 16_000, sampler="sequential")["data"]
    evaluation = {"batch_size": 512, "keep_outputs": True, "data": data}
    result = cured(job({"batch_size": batch_size, "evaluation": evaluation}))
    assert {"evaluation.batch_size", "evaluation.keep_outputs"} <= set(result.remedies[0].set)
    assert ("batch_size" in result.remedies[0].set) == (batch_size == 64)
    assert any("the evaluation does not fit" in note for note in result.notes)


def test_a_leak_is_named_and_carried_to_the_step_that_overflows(run, cured):
    result = cured(job(model="Leaky"))
    assert (result.leak.line, result.leak.bytes_per_update) == (line_of("# the leak"), 32 * 500 * 80 * 4)
    assert any("stop the growth" in note for note in result.notes)
    step = result.leak.overflow_step
    assert run(job({"training.max_steps": step - 1}, "Leaky")).verdict != "oom"
    assert run(job({"training.max_steps": step}, "Leaky")).failure.step == step


def test_a_recurrent_job_is_tight_while_only_the_estimate_fits(run):
    result = run(job({"batch_size": 12}, "Recurrent"))
    assert result.verdict == "tight"
    assert "cuDNN" in result.reason
    assert run(job({"batch_size": 12, "gpu.cudnn_scratch_scale": 2}, "Recurrent")).verdict == "oom"


def test_a_convolution_workspace_gives_way(run):
    roomy = run(job({"batch_size": 80, "gpu.memory": "4GiB"}, "Convolutional"))
    assert roomy.peak_allocated_bytes > 1024 * MIB
    assert any("convolution workspace" in note for note in roomy.notes)
    assert run(job({"batch_size": 80}, "Convolutional")).verdict == "fits"


def test_the_details_add_up_and_the_formula_predicts_another_shape(run):
    result = run(job(), details=True)
    details = result.details
    assert details.module_tree.bytes == result.peak_allocated_bytes
    assert max(map(sum, zip(*details.step_timeline.categories.values(), strict=True))) == result.peak_allocated_bytes
    constant, slope = details.formula.terms
    assert slope.factors == ["batch", "frames"]
    other = run(job({"batch_size": 20, "dims.frames": 700}))
    assert constant.bytes + slope.bytes * 20 * 700 == pytest.approx(other.peak_allocated_bytes, rel=0.02)
    json.dumps(result.to_dict(details=True))


def test_pytorch_reads_the_snapshot(run):
    from torch.cuda._memory_viz import segsum, trace

    snapshot = pickle.loads(pickle.dumps(run(job(), details=True).details.snapshot))
    assert "total_reserved" in segsum(snapshot)
    assert "entries" in trace(snapshot)


def test_a_baseline_names_the_module_that_grew(run):
    before, after = run(job()), run(job({"model.args.layers": 5}))
    comparison = baseline.compare(after, [before.to_dict()], baseline.MaxGrowth.parse("5%"))
    assert comparison.exceeded
    assert comparison.modules[0].name.startswith("blocks.*")


def test_a_sweep_agrees_with_a_check(tracer, run):
    (row,) = sweep(Study(tracer), job(), ["rtx-3060-ti"], {})
    assert row.max_safe_batch_size == run(job({"gpu": {"name": row.gpu}}), search=True).max_safe_batch_size


def test_a_model_that_raises_gives_unknown_with_its_line(run):
    result = run(job(model="Mismatched"))
    assert result.verdict == "unknown"
    assert line_of("# the mistake") in result.reason
