"""The configs in configs/. Large models are cut to a layer or two, which leaves their techniques as they are."""

import json
import math
from importlib.util import find_spec

import pytest
from checking import CONFIGS, GIB, MIB, assumes, checked, is_older

from oomcheck.config import load_config

ONE_LAYER = {"model.args.num_hidden_layers": 1}
SMALL_RESNET = {"model.factory": "torchvision.models:resnet18"}
VAE_PARAMETERS = 61_813_479  # of configs/models/diffusion.py with one layer, as torch counts them
FITTING = {
    "llama.yaml": (ONE_LAYER, "training.padded"),
    "lora.yaml": (ONE_LAYER, "flash_attention_2"),
    "qlora.yaml": (ONE_LAYER, "NF4"),
    "adamw-8bit.yaml": (ONE_LAYER, "8-bit AdamW"),
    "fsdp.yaml": (ONE_LAYER, "NCCL"),
    "zero.yaml": (ONE_LAYER, "DeepSpeed"),
    "mixture-of-experts.yaml": (ONE_LAYER, "routing"),
    "ddp.yaml": (SMALL_RESNET, "NCCL"),
    "pretrained-factory.yaml": ({"model.args.compile": False}, "last.pt is not here"),
    "detector.yaml": ({}, "upper bound"),
    "native-extension.yaml": ({"model.args.layers": 1}, "as its declaration says"),
    "dynamic-batches.yaml": ({"model.args.layers": 1, "data.count": 1000}, "budget"),
}
WITH_OWN_TEST = (
    "resnet50.yaml",
    "nanogpt.yaml",
    "checkpointing.yaml",
    "whisper.yaml",
    "dpo.yaml",
    "diffusion.yaml",
    "evaluation.yaml",
    "leak.yaml",
)
WITH_LIBRARIES = {"qlora.yaml": "bitsandbytes", "adamw-8bit.yaml": "bitsandbytes", "zero.yaml": "deepspeed"}
NEEDS = {
    "ddp.yaml": "torchvision",
    "pretrained-factory.yaml": "torchvision",
    "detector.yaml": "torchvision",
}


def require(library):
    """torchvision's wheels do not install beside a CPU build of torch."""
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")


def fitting(name, overrides):
    result = checked(name, overrides)
    assert result.verdict == "fits"
    return result


def bytes_under(result, module):
    return sum(size for path, size in result.modules.items() if path.split(".")[0] == module)


def test_the_first_example_fits():
    require("torchvision")
    result = checked("resnet50.yaml")
    assert result.verdict == "fits"
    assert result.run.parameters == 25_557_032
    assert 5 * GIB < result.peak_allocated_bytes < 7 * GIB


@pytest.mark.parametrize("name", FITTING)
def test_an_example_fits_and_says_what_it_assumes(name):
    require(NEEDS.get(name, "torch"))
    if name == "mixture-of-experts.yaml" and is_older("torch", "2.8"):
        pytest.skip("its FSDP refuses adapters in fp32 beside frozen weights in bf16")
    cut, words = FITTING[name]
    result = checked(name, cut, by_rules=name in WITH_LIBRARIES)
    assert result.verdict == "fits"
    assert result.peak_allocated_bytes > result.breakdown["parameters"] > 0
    assert assumes(result, words)


@pytest.mark.parametrize("name", WITH_LIBRARIES)
def test_the_real_library_runs_where_it_is_installed(name):
    require(WITH_LIBRARIES[name])
    cut, words = FITTING[name]
    result = fitting(name, cut)
    assert not assumes(result, words) and not assumes(result, "Rules stand in")
    assert result.run.parameters == checked(name, cut, by_rules=True).run.parameters


def test_nanogpt_trains_with_its_own_loss_and_optimizer():
    result = fitting("nanogpt.yaml", {"model.args.layers": 1})
    weights = 4 * result.run.parameters
    assert result.breakdown["optimizer"] == pytest.approx(2 * weights, rel=0.01)
    assert ([12 * 1024, 50304], "float32") in [(buffer.shape, buffer.dtype) for buffer in result.loss_workspaces]
    # The peak is at the start of backward, so these gradients are those that earlier batches have accumulated.
    assert result.breakdown["gradients"] == pytest.approx(weights, rel=0.01)


def test_checkpointing_drops_the_activations_inside_the_named_class():
    recomputed = fitting("checkpointing.yaml", {"model.args.layers": 1})
    kept = fitting("checkpointing.yaml", {"model.args.layers": 1, "training.gradient_checkpointing": False})
    # In bf16, at the least: the input and output of the GELU (4 widths each), and the queries, keys and values.
    inside_a_block = 12 * 1024 * (4 + 4 + 3) * 768 * 2
    assert kept.breakdown["activations"] - recomputed.breakdown["activations"] > inside_a_block
    assert kept.peak_allocated_bytes - recomputed.peak_allocated_bytes > inside_a_block


def test_whisper_pads_every_clip_and_takes_the_text_lengths_from_the_manifest():
    result = fitting("whisper.yaml", {"model.args.encoder_layers": 1, "model.args.decoder_layers": 1})
    clips = [json.loads(line) for line in (CONFIGS / "data" / "synthetic-manifest.json").read_text().splitlines()]
    words = {clip["audio_filepath"]: len(clip["text"].split()) for clip in clips}
    assert result.run.samples == len(clips)
    assert result.worst_batch.dims == {"tokens": math.ceil(1.3 * max(words.values())) + 5}
    assert words[result.worst_batch.sample_ids[0]] == max(words.values())
    # 30 s are 3,000 frames of 80 mel bins.
    assert result.breakdown["inputs"] == pytest.approx(16 * 80 * 3000 * 4, abs=MIB)


def test_dpo_holds_the_reference_model_without_optimizer_state():
    result = fitting("dpo.yaml", {**ONE_LAYER, "models.reference.args.num_hidden_layers": 1})
    policy = 2 * result.run.trainable_parameters
    assert result.breakdown["parameters"] == pytest.approx(2 * policy, rel=0.01)
    assert result.breakdown["optimizer"] == pytest.approx(2 * policy, rel=0.01)
    # It runs first, so cuBLAS's workspace is counted under it. None of its activations is kept.
    assert policy <= bytes_under(result, "reference") <= policy + result.breakdown["workspace"]
    # Two answers for each of two samples, in int64.
    assert result.breakdown["inputs"] == 2 * 2 * 1024 * 8


def test_diffusion_holds_a_frozen_vae_in_half_precision():
    require("diffusers")
    result = fitting("diffusion.yaml", {"model.args.layers": 1, "models.vae.args.layers": 1})
    unet, vae = 4 * result.run.trainable_parameters, 2 * VAE_PARAMETERS
    # The allocator hands out a block whole when less than 1 MiB of it would be left.
    assert vae <= bytes_under(result, "vae") < 1.1 * vae
    assert result.breakdown["parameters"] == pytest.approx(unet + vae, rel=0.02)
    assert result.breakdown["gradients"] == pytest.approx(unet, rel=0.02)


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
    assert names == {*FITTING, *WITH_OWN_TEST}
    manual = (CONFIGS / "README.md").read_text()
    for name in names:
        assert f"`{name}`" in manual
        assert load_config(CONFIGS / name).settings.gpu.name != "auto"


def test_explain_counts_the_parameters_of_each_module():
    pytest.importorskip("torchvision")
    tree = checked("resnet50.yaml", details=True).details.module_tree
    counts = {child.name: child.parameters for child in tree.children}
    assert (tree.parameters, counts["fc"], counts["conv1"]) == (25_557_032, 2048 * 1000 + 1000, 64 * 3 * 7 * 7)
