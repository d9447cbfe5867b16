"""The configs in configs/. Large models are cut to a layer or two, which leaves their techniques as they are."""

from importlib.util import find_spec

import pytest
from checking import CONFIGS, GIB, assumes, checked

from oomcheck.config import load_config

ONE_LAYER = {"model.args.num_hidden_layers": 1}
SMALL_RESNET = {"model.factory": "torchvision.models:resnet18"}
FITTING = {
    "llama.yaml": (ONE_LAYER, "no padding"),
    "lora.yaml": (ONE_LAYER, "flash_attention_2"),
    "qlora.yaml": (ONE_LAYER, "NF4"),
    "adamw-8bit.yaml": (ONE_LAYER, "8-bit AdamW"),
    "fsdp.yaml": (ONE_LAYER, "NCCL"),
    "zero.yaml": (ONE_LAYER, "DeepSpeed"),
    "mixture-of-experts.yaml": (ONE_LAYER, "routing"),
    "ddp.yaml": (SMALL_RESNET, "NCCL"),
    "pretrained-factory.yaml": ({}, "traced eagerly"),
    "nanogpt.yaml": ({"model.args.layers": 1}, ""),
    "checkpointing.yaml": ({"model.args.layers": 1}, ""),
    "whisper.yaml": ({"model.args.encoder_layers": 1, "model.args.decoder_layers": 1}, ""),
    "dpo.yaml": ({**ONE_LAYER, "models.reference.args.num_hidden_layers": 1}, ""),
    "diffusion.yaml": ({"model.args.layers": 1, "models.vae.args.layers": 1}, ""),
    "detector.yaml": ({}, "upper bound"),
    "native-extension.yaml": ({"model.args.layers": 1}, "as its declaration says"),
    "dynamic-batches.yaml": ({"model.args.layers": 1, "data.count": 1000}, "budget"),
}
NEEDS = {
    "ddp.yaml": "torchvision",
    "pretrained-factory.yaml": "torchvision",
    "detector.yaml": "torchvision",
    "diffusion.yaml": "diffusers",
}


def require(library):
    """torchvision's wheels do not install beside a CPU build of torch."""
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")


def test_the_first_example_fits():
    require("torchvision")
    result = checked("resnet50.yaml")
    assert result.verdict == "fits"
    assert result.run.parameters == 25_557_032
    assert 5 * GIB < result.peak_allocated_bytes < 7 * GIB


@pytest.mark.parametrize("name", FITTING)
def test_an_example_fits_and_says_what_it_assumes(name):
    require(NEEDS.get(name, "torch"))
    cut, words = FITTING[name]
    result = checked(name, cut)
    assert result.verdict == "fits"
    assert result.peak_allocated_bytes > result.breakdown["parameters"] > 0
    assert assumes(result, words)


def test_kept_logits_overflow_in_evaluation():
    result = checked("evaluation.yaml", ONE_LAYER)
    assert (result.verdict, result.failure.phase) == ("oom", "evaluation")


def test_a_leak_is_traced_to_its_line():
    result = checked("leak.yaml")
    assert result.verdict == "oom"
    assert "logging_loss.py" in result.leak.line
    assert result.leak.bytes_per_update == pytest.approx(10 * 1200 * 97 * 4, abs=512)


def test_every_example_is_tested_and_documented():
    names = {path.name for path in CONFIGS.glob("*.yaml")}
    assert names == {*FITTING, "resnet50.yaml", "evaluation.yaml", "leak.yaml"}
    manual = (CONFIGS.parent / "docs" / "techniques.md").read_text()
    for name in names:
        assert f"`{name}`" in manual
        assert load_config(CONFIGS / name).settings.gpu.name != "auto"
