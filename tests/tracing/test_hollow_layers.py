"""Layers that share one trace allocate and free just what they would if each were traced."""

import pytest
from checking import checked
from tracing import stacks


def ran_hollow(apart, case):
    (shared, has_run_hollow), (traced, _) = (apart(stacks.story, case, each) for each in (True, False))
    assert shared == traced
    return has_run_hollow


@pytest.mark.parametrize("case", stacks.SHARED)
def test_hollow_layers_change_no_event(apart, case):
    assert ran_hollow(apart, case)


@pytest.mark.parametrize("case", stacks.OF_TRANSFORMERS)
def test_the_layers_of_transformers_run_hollow_unless_they_fill_a_cache(apart, case):
    layer = pytest.importorskip("transformers.modeling_layers").GradientCheckpointingLayer
    is_checkpointed_outside = "checkpointed" in case and "__call__" in vars(layer)  # as in older releases
    assert ran_hollow(apart, case) == ("cache" not in case and not is_checkpointed_outside)


@pytest.mark.parametrize("case", stacks.TRACED)
def test_layers_that_may_differ_or_that_leave_a_mark_are_traced(apart, case):
    assert not ran_hollow(apart, case)


@pytest.mark.parametrize("case", stacks.CONTRADICTED)
def test_a_backward_pass_that_differs_contradicts_the_sharing(apart, case):
    assert apart(stacks.story, case, True) is None


@pytest.mark.parametrize("case", ["Net", "Tapped"])
def test_a_config_has_the_figures_of_a_whole_trace(case):
    config = {"model": {"factory": f"{stacks.__file__}:{case}"}, "inputs": {"x": {"shape": ["batch", 8, stacks.WIDTH]}}}
    config |= {"batch_size": 512, "gpu": "t4", "loss": f"{stacks.__file__}:mean"}
    shared, traced = (checked(config | {"hollow_calls": each}) for each in (True, False))
    assert shared.peak_reserved_bytes == traced.peak_reserved_bytes and not shared.doubts
    assert shared.peak_allocated_bytes == traced.peak_allocated_bytes
