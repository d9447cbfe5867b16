from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from checking import MIB, assumes

from oomcheck import InputError
from oomcheck.integrations.flash_attn import in_transformers as flash_attn

BLOCKS = 4 * 8 * 512 * 512
LORA = {"model.lora": {"r": 8, "target_modules": ["q_proj"]}}


@pytest.mark.parametrize(("kind", "size"), [("nf4", 0.5 + 4 / 64), ("int8", 1)])
@pytest.mark.parametrize("by_rules", [True, False])
def test_quantised_weights_shrink_and_keep_their_count(llama, kind, size, by_rules):
    plain, small = llama(LORA), llama({**LORA, "model.quantization": kind}, by_rules=by_rules)
    linear = 2 * 2048 * 2048 + 2 * 2048 * 512 + 3 * 2048 * 8192
    saved = plain.breakdown["parameters"] - small.breakdown["parameters"]
    assert saved == pytest.approx((2 - size) * linear, rel=0.06)
    assert small.peak_allocated_bytes > small.breakdown["parameters"] + 2 * 2048 * 8192  # one layer, dequantised
    assert small.run.parameters == plain.run.parameters
    assert assumes(small, "bitsandbytes") == (by_rules or not find_spec("bitsandbytes"))


def test_a_factory_can_quantise_as_it_loads(llama, code, tiny):
    tokens = {"shape": ["batch", "tokens"], "dtype": "int64"}
    model = {"model.huggingface": None, "model.factory": code("qlora"), "training.precision": "bf16-mixed"}
    result = llama({**model, "inputs": {"input_ids": tokens, "labels": tokens}}, by_rules=True)
    assert assumes(result, "NF4")
    assert result.breakdown["parameters"] < 45 * MIB


def test_8_bit_state_is_a_quarter_and_paged_state_is_left_out_aloud(net):
    small, paged = net({"optimizer": "adamw_8bit"}), net({"optimizer": "paged_adamw"})
    assert small.breakdown["optimizer"] == pytest.approx(small.breakdown["parameters"] / 2, rel=0.03)
    assert paged.breakdown["optimizer"] < MIB
    assert assumes(paged, "not counted")


def test_flash_attention_is_linear_in_the_length(llama):
    eager = llama({"dims.tokens": 4096, "model.attention": "eager"})
    fused = llama({"dims.tokens": 4096, "model.attention": "flash_attention_2"})
    assert fused.peak_allocated_bytes < eager.peak_allocated_bytes - 4 * 32 * 4096**2
    assert assumes(fused, "flash_attention_2")


def test_flash_attention_takes_padded_batches(llama):
    lengths = {"dims.tokens": {"min": 100, "median": 200, "max": 500}, "data": {"count": 8}, "batch_size": 4}
    assert assumes(llama({**lengths, "model.attention": "flash_attention_2"}), "without its padding")


def test_flash_attention_is_refused_on_a_card_that_cannot_run_it(monkeypatch):
    class Model:
        _supports_flash_attn, _check_and_adjust_attn_implementation = True, None

    monkeypatch.setattr(flash_attn, "release_of", lambda _: (4, 54))
    flash_attn.skip_package_check(SimpleNamespace(PreTrainedModel=Model))
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (7, 5))
    with pytest.raises(InputError, match="Ampere"):
        Model()._check_and_adjust_attn_implementation("flash_attention_2")


@pytest.mark.parametrize(
    "form",
    [
        {"training.gradient_checkpointing": ["Block"]},
        {"training.gradient_checkpointing": ["Block"], "training.reentrant_checkpointing": True},
        {"model.args.reentrant": False},
        {"model.args.reentrant": True},
    ],
)
def test_checkpointing_keeps_only_the_inputs_of_blocks(net, form):
    large = {"batch_size": 65536, "model.args.depth": 8}
    assert net({**large, **form}).peak_allocated_bytes < net(large).peak_allocated_bytes / 2


def test_the_hugging_face_switch_checkpoints(llama):
    large = {"batch_size": 64, "model.args.num_hidden_layers": 3}
    on = llama({**large, "training.gradient_checkpointing": True})
    assert on.peak_allocated_bytes < 0.7 * llama(large).peak_allocated_bytes


def test_every_expert_is_taken_to_get_a_token(net, code):
    result = net({"model.factory": code("mixture"), "batch_size": 64})
    assert result.breakdown["optimizer"] >= 2 * 4 * BLOCKS
    assert assumes(result, "worst legal routing")
