from importlib.util import find_spec

import pytest
from checking import CONFIGS, MIB, assumes, checked, is_older

from tools.reference import judge

WEIGHTS = 512 * 1024 + 8 * 8 * 1024 * 1024 + 1024 * 8


@pytest.fixture
def zero(net):
    if find_spec("deepspeed"):
        pytest.skip("the rule is used only where DeepSpeed is not installed")

    def check(strategy, ranks=8, precision="bf16", **keys):
        distributed = {"strategy": strategy, "world_size": ranks, "reduce_bucket_size": 1e6, **keys}
        model = {"model.args": {"width": 1024, "depth": 8}, "optimizer.args.fused": True}
        return net({**model, "training.precision": precision, "distributed": distributed})

    return check


def test_stage_1_partitions_only_the_masters_and_moments(zero):
    result = zero("zero1")
    assert result.breakdown["parameters"] == pytest.approx(2 * WEIGHTS, rel=0.02)
    assert result.breakdown["optimizer"] == pytest.approx(12 * WEIGHTS / 8, rel=0.03)
    assert result.breakdown["gradients"] >= 2 * WEIGHTS
    assert assumes(result, "follows DeepSpeed")


def test_stage_2_never_holds_all_gradients(zero):
    result = zero("zero2")
    assert result.breakdown["parameters"] == pytest.approx(2 * WEIGHTS, rel=0.02)
    assert result.breakdown["gradients"] <= 8.2 * WEIGHTS / 8


def test_stage_3_holds_a_partition_and_the_gathered_window(zero):
    result = zero("zero3", 1024, max_live_parameters=4e6)
    largest = 4 * 1024 * 1024
    assert result.breakdown["parameters"] == pytest.approx(2 * (WEIGHTS / 1024 + 4e6 + largest), abs=2 * MIB)
    assert result.peak_allocated_bytes < 2 * WEIGHTS


def test_the_bucket_is_as_large_as_it_is_set_whatever_the_model(zero):
    one, two = (zero("zero2", reduce_bucket_size=5e8, overlap_comm=overlap) for overlap in (False, True))
    assert two.peak_allocated_bytes - one.peak_allocated_bytes == pytest.approx(1e9, rel=0.01)


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_offload_leaves_no_optimizer_state_on_the_card(zero, strategy):
    assert zero(strategy, cpu_offload=True).breakdown["optimizer"] == 0


def test_mixed_precision_means_half_weights_and_says_so(zero):
    result = zero("zero2", precision="fp16-mixed")
    assert result.breakdown["parameters"] == pytest.approx(2 * WEIGHTS, rel=0.02)
    assert assumes(result, "no autocast")


def test_a_key_of_another_strategy_is_reported(zero):
    assert assumes(zero("zero1", wrap=["Block"]), "`distributed.wrap` has no effect")


@pytest.mark.parametrize("name", ["zero1", "zero2-offload", "zero3", "zero3-small-buckets"])
def test_a_config_is_held_to_a_recorded_run_of_deepspeed(name):
    """The rule counts gathered weights at their limit, so it may be a little over."""
    if name == "zero1" and is_older("transformers", "4.57"):
        pytest.skip("this Llama keeps more activations than the recorded one, and they take further segments")
    case = CONFIGS.parent / "tools/reference/kernels" / f"{name}.yaml"
    real, result = judge.answer(case), checked(case)
    assert 0.99 < result.peak_allocated_bytes / real["peak_allocated_bytes"] < 1.05
    assert 0.95 < result.peak_reserved_bytes / real["peak_reserved_bytes"] < 1.10
