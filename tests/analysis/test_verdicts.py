import pytest
from analysis.toy import GIB, KIB, MIB, Source, check, config, lengths

from oomcheck.analysis.replay import native

STATE = 4 * 20 * MIB
PEAK = 456 * MIB
"""Weights, gradients and two moments, the activations of 4 layers and the output, in backward."""


def on_card(mebibytes, margin=0, **overrides):
    return {"gpu.memory": f"{mebibytes}MiB", "gpu.margin": f"{margin}MiB", **overrides}


def test_the_breakdown_is_what_is_alive_at_the_peak():
    result = check(config())
    assert result.verdict == "fits"
    assert result.peak_allocated_bytes == sum(result.breakdown.values()) == sum(result.modules.values()) == PEAK
    alive = {name: size for name, size in result.breakdown.items() if size}
    assert alive == {"parameters": STATE, "gradients": STATE, "optimizer": 2 * STATE, "activations": 136 * MIB}
    assert (result.worst_batch.step, result.worst_batch.phase, result.worst_batch.dims) == (
        2,
        "backward",
        {"frames": 64},
    )
    assert result.run.steps == 3
    assert "The model is a toy." in result.assumptions


@pytest.mark.parametrize(
    ("card", "verdict", "code", "strict_code"),
    [(on_card(700, 50), "fits", 0, 0), (on_card(700, 300), "tight", 0, 1), (on_card(450), "oom", 1, 1)],
)
def test_the_margin_parts_fits_from_tight(card, verdict, code, strict_code):
    result = check(config(card))
    assert (result.verdict, result.exit_code(), result.exit_code(strict=True)) == (verdict, code, strict_code)
    assert (result.failure is not None) == (verdict == "oom")


def test_the_overhead_is_not_available_and_shows_in_nvidia_smi():
    assert check(config(on_card(700, **{"gpu.overhead": "300MiB"}))).verdict == "oom"
    result = check(config({"gpu.overhead": "100MiB"}))
    assert result.nvidia_smi_bytes == result.peak_reserved_bytes + 100 * MIB
    assert result.need_bytes == PEAK + 100 * MIB
    assert any("nvidia-smi" in note for note in result.notes)


def test_a_memory_fraction_limits_the_job():
    assert check(config({"gpu.memory_fraction": 0.4})).verdict == "oom"


def test_the_cache_is_given_back_under_pressure():
    roomy, small = check(config()), check(config(on_card(540)))
    assert small.verdict == "fits"
    assert small.peak_reserved_bytes <= 540 * MIB < roomy.peak_reserved_bytes


def test_after_oom_the_peaks_are_those_without_limit():
    result, roomy = check(config(on_card(300))), check(config())
    assert (result.peak_allocated_bytes, result.peak_reserved_bytes) == (PEAK, roomy.peak_reserved_bytes)


def test_a_failure_in_the_set_up_is_at_step_0():
    failure = check(config(weights=301 * MIB)).failure
    assert (failure.epoch, failure.step, failure.phase, failure.module) == (0, 0, "setup", "layers.3")
    assert (failure.request_bytes, failure.tensor_bytes) == (302 * MIB, 301 * MIB)


def test_the_loss_workspace_has_its_shape_and_note():
    result = check(config(loss=4 * MIB))
    assert (result.failure.phase, result.failure.request_bytes, result.failure.shape) == ("loss", 2 * GIB, [8, 64])
    assert (result.loss_workspaces[0].bytes, result.loss_workspaces[0].shape) == (2 * GIB, [8, 64])
    assert result.failure.note in result.notes


def test_accumulation_keeps_the_gradients_through_the_forward_pass():
    job = {"loss": 512 * KIB}
    plain, accumulating = check(config(**job)), check(config({"training.gradient_accumulation": 500}, **job))
    assert accumulating.peak_allocated_bytes == plain.peak_allocated_bytes + STATE
    assert accumulating.run.steps == 1500


def test_a_workspace_that_cudnn_can_do_without_raises_the_peak_but_never_fails():
    assert check(config({"gpu.memory": "8GiB"}, scratch=2 * GIB)).breakdown["workspace"] == 2 * GIB
    small = check(config(scratch=2 * GIB))
    assert (small.verdict, small.breakdown["workspace"]) == ("fits", 0)
    assert all(check(config(on_card(540), scratch=size * MIB)).verdict != "oom" for size in range(20, 400, 10))


def test_the_scratch_scale_multiplies_estimates():
    job = {"scratch": 400 * MIB, "certainty": "ESTIMATE"}
    assert check(config({"gpu.cudnn_scratch_scale": 0.5}, **job)).breakdown["workspace"] == 200 * MIB
    without = check(config({"gpu.cudnn_scratch_scale": 0}, **job))
    assert without.peak_allocated_bytes == PEAK
    assert any("left out" in sentence for sentence in without.assumptions)


@pytest.mark.parametrize(("size", "spread", "verdict"), [(300, 1.2, "fits"), (300, 3, "tight"), (900, 3, "oom")])
def test_a_verdict_that_hangs_on_an_estimate_is_tight(size, spread, verdict):
    assert check(config(scratch=size * MIB, certainty="ESTIMATE", spread=spread)).verdict == verdict


def test_benchmark_trials_fill_the_card_but_are_not_needed():
    result = check(config(scratch=50 * GIB, certainty="TRIAL"))
    assert result.verdict == "fits"
    assert result.peak_allocated_bytes > 900 * MIB
    assert result.need_bytes == PEAK
    assert any("cudnn_benchmark" in note for note in result.notes)


def test_another_stream_has_a_cache_of_its_own():
    job = {"scratch": 8 * MIB, "certainty": "EXACT"}
    assert check(config(stream=1, **job)).peak_reserved_bytes > check(config(**job)).peak_reserved_bytes


def test_a_doubt_never_passes_as_fits():
    result = check(config(doubts=["A kernel was guessed."]), search=True, remedies=True)
    assert (result.verdict, result.max_safe_batch_size, result.remedies) == ("unknown", 0, [])
    assert (result.exit_code(), result.fault, result.peak_allocated_bytes) == (3, "oomcheck", PEAK)
    assert result.max_likely_batch_size == check(config(), search=True).max_safe_batch_size
    assert "a kernel was guessed" in result.reason
    assert result.doubts == result.assumptions[:1]


def test_doubts_that_are_allowed_give_tight_and_stay_in_the_report():
    result = check(config({"allow_doubts": True}, doubts=["A kernel was guessed."]))
    assert (result.verdict, result.exit_code(), result.doubts) == ("tight", 0, ["A kernel was guessed."])
    assert [(guess.direction, guess.is_doubt) for guess in result.guesses[:2]] == [("under", True), ("neither", False)]


def test_a_doubt_does_not_hide_a_sure_overflow():
    assert check(config(on_card(300), doubts=["A kernel was guessed."])).verdict == "oom"


def test_a_job_that_cannot_be_traced_is_unknown():
    result = check(config(refuses_batch=8), search=True, remedies=True, details=True)
    assert (result.verdict, result.advice, result.max_safe_batch_size) == ("unknown", "Use another.", None)
    assert result.capacity_bytes == GIB


def test_the_tail_of_a_sorted_epoch_is_named(tmp_path):
    result = check(config(lengths(tmp_path, [900, *[30] * 79], sampler="sorted", epochs=2)))
    failure = result.failure
    assert (failure.epoch, failure.step, failure.steps_done, failure.progress) == (1, 10, 9, 0.45)
    assert (failure.dims, failure.sample_ids[0]) == ({"frames": 900}, "clip0")
    assert (result.worst_possible_batch, result.chance_of_failure) == (None, None)


def test_max_steps_ends_the_run_before_the_tail(tmp_path):
    data = lengths(tmp_path, [900, *[30] * 79], sampler="sorted")
    assert check(config({**data, "training.max_steps": 9})).verdict == "fits"


def test_the_cache_carries_over_a_sorted_epoch(tmp_path):
    result = check(config({**lengths(tmp_path, range(20, 180), sampler="sorted"), "gpu.memory": "80GiB"}))
    assert result.peak_reserved_bytes > 3 * result.peak_allocated_bytes


def test_a_batch_that_only_another_order_makes_is_oom(tmp_path):
    """The long clip is moved until the seeded order puts it in the last batch, which is small."""
    for place in range(10):
        data = lengths(tmp_path, [400 if index == place else 30 for index in range(10)])
        if (exact := check(config({**data, "data.exact_order": True}))).verdict == "fits":
            break
    assert exact.worst_batch.batch_size == 2
    result = check(config(data))
    assert (result.verdict, result.failure.epoch, result.failure.step) == ("oom", None, None)
    assert (result.worst_possible_batch.batch_size, result.failure.sample_ids[0]) == (8, f"clip{place}")
    assert result.peak_allocated_bytes == exact.peak_allocated_bytes
    assert result.need_bytes == result.worst_possible_batch.peak_allocated_bytes
    assert result.chance_of_failure == pytest.approx(0.8, abs=0.04)


def test_fragmentation_alone_is_called_so_and_expandable_segments_cure_it():
    """Two weights of 7 MiB fill a segment of 20 MiB."""
    result = check(config(on_card(900), layers=20, weights=7 * MIB, width=KIB), remedies=True)
    assert result.failure.fragmentation
    assert "fragmentation" in result.reason
    assert any("only cause" in note for note in result.notes)
    assert {"gpu.allocator": "expandable_segments:True"} in [remedy.set for remedy in result.remedies]


def test_the_worst_rank_decides(tmp_path):
    data = lengths(tmp_path, [900 if index == 77 else 30 for index in range(128)], sampler="sequential")
    failure = check(config({**data, "distributed": {"strategy": "ddp", "world_size": 4}})).failure
    assert (failure.rank, failure.step, failure.sample_ids[0]) == (1, 3, "clip77")


def test_evaluation_runs_with_the_optimizer_state_resident():
    result = check(config({"evaluation.batch_size": 128}))
    assert result.peak_allocated_bytes == 3 * STATE + 8 * MIB + 512 * MIB
    assert result.worst_batch.phase == "evaluation"
    failure = check(config({"evaluation.batch_size": 256})).failure
    assert (failure.phase, failure.step, failure.batch_size) == ("evaluation", 3, 256)


def test_outputs_kept_for_metrics_add_up_over_the_evaluation(tmp_path):
    data = lengths(tmp_path, [64] * 8000, sampler="sequential")
    evaluation = {"dims": {"frames": data["dims.frames"]}, "data": data["data"]}
    assert check(config({"evaluation": evaluation})).verdict == "fits"
    result = check(config({"evaluation": {**evaluation, "keep_outputs": True}}))
    assert result.failure.phase == "evaluation"
    assert result.breakdown["other"] == (8000 + 7992) * MIB


def test_a_pinned_dim_takes_few_traces_and_keeps_the_peak(tmp_path):
    data, source = lengths(tmp_path, range(10, 170), sampler="sorted"), Source()
    result = check(config(data, pinned=True), source=source)
    assert source.asked.total() <= 8
    assert result.peak_allocated_bytes == pytest.approx(check(config(data)).peak_allocated_bytes, rel=0.01)
    assert any("rounded up" in sentence for sentence in result.assumptions)


def test_progress_counts_the_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "BUILT", False)  # the replay in C reports once for many steps
    calls = []
    check(config(lengths(tmp_path, range(1, 81), sampler="sorted")), progress=lambda *call: calls.append(call))
    assert {"Reading the lengths", "Tracing the model"} <= {stage for stage, _, _ in calls}
    assert [done for _, done, total in calls if total == 11][:11] == list(range(11))
