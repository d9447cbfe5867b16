import pytest
import torch
from checking import MIB

from oomcheck import InputError
from oomcheck.model_script.losses import own_loss


@pytest.mark.parametrize("change", [{"model.args.returns": "pair", "model.output": 1}, {"model.args.returns": "terms"}])
def test_the_loss_is_found_in_what_forward_returns(net, change):
    assert net(change).peak_allocated_bytes == pytest.approx(net().peak_allocated_bytes, abs=4096)


def test_an_output_that_is_no_loss_is_explained():
    with pytest.raises(InputError, match=r"model\.output"):
        own_loss((torch.ones(8), torch.ones(())))


def test_frozen_weights_get_no_gradients_or_state(net):
    result = net({"model.frozen": ["blocks.[0-2]", "stem"]})
    assert result.run.trainable_parameters == 8 * 512 * 512 + 512 * 8
    assert result.breakdown["optimizer"] <= 12.1 * result.run.trainable_parameters


def test_a_second_model_keeps_its_dtype_and_stays_out_of_the_optimizer(net, code):
    teacher = {"factory": code("Net"), "dtype": "float16", "frozen": True}
    alone, both = net(), net({"models.teacher": teacher, "training.step_function": code("distil")})
    assert both.breakdown["parameters"] == pytest.approx(1.5 * alone.breakdown["parameters"], abs=2 * MIB)
    assert both.breakdown["optimizer"] == pytest.approx(alone.breakdown["optimizer"], rel=0.03)


def test_a_function_can_make_the_inputs(net, code):
    assert net({"inputs": code("inputs")}).peak_allocated_bytes == net().peak_allocated_bytes


def test_a_function_can_make_the_optimizer(net, code):
    assert 0 < net({"optimizer": {"factory": code("head_only"), "args": {"lr": 0.1}}}).breakdown["optimizer"] < MIB
