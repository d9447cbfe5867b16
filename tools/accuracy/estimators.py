"""Asks three other tools for the allocated peak of a case. Each raises where it has no answer."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import memtracker
from tools.reference.real.batches import largest_batch
from tools.reference.real.case import Case
from tools.reference.real.model import adapt, construct
from tools.reference.real.tensors import make_tensors, weights_dtype

PREFLIGHT_PRECISIONS = {
    "fp32": "fp32",
    "bf16": "pure-bf16",
    "fp16": "pure-fp16",
    "bf16-mixed": "amp",
    "fp16-mixed": "amp",
}
PREFLIGHT_NAMES = {"../hf/llama-8b": "llama-3-8b", "torchvision.models:vit_b_16": "vit-base-patch16-224"}
"""Models that its catalogue knows by another name."""


class CannotExpress(Exception):
    """The tool has no way to describe this job."""


def _on_meta(case: Case) -> torch.nn.Module:
    with torch.device("meta"):
        return adapt(case, construct(case))


def _optimizer(case: Case) -> str:
    return case.section("optimizer").get("name", "adamw").lower()


def accelerate(case: Case) -> list[int]:
    """The command's column "Training using Adam". It wants a hub id, so its own functions get the model instead."""
    from accelerate.commands.estimate import estimate_training_usage
    from accelerate.utils import calculate_maximum_sizes

    spec = case.config["model"]
    if spec.get("factory", "").partition(":")[0].endswith(".py"):
        raise CannotExpress("it takes only models of transformers and timm")
    if "lora" in spec or spec.get("frozen"):
        raise CannotExpress("it trains every parameter")
    if not _optimizer(case).startswith("adam"):
        raise CannotExpress("it knows only Adam")
    size, _ = calculate_maximum_sizes(_on_meta(case).float())
    dtypes = ["float32"] if case.section("training").get("precision", "fp32") == "fp32" else ["float32", "float16"]
    return [max(estimate_training_usage(size, dtype).values()) for dtype in dtypes]


class _OneInput(torch.nn.Module):
    """torch-preflight hands a model one tensor, so this supplies the others."""

    def __init__(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.model, self.inputs = model, inputs

    def forward(self, _first: torch.Tensor) -> Any:
        return self.model(**self.inputs)


def _preflight_profiles(case: Case, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Iterator[Any]:
    """Its three ways to learn a model: its catalogue, a Hugging Face config, and a forward pass on meta tensors."""
    from torch_preflight.vram import archdb, guard
    from torch_preflight.vram.providers.hub import shape_from_config

    spec, live = case.config["model"], guard.profile_live_model(model)
    example, *_ = inputs.values()
    name = spec.get("huggingface") or spec["factory"]
    if listed := archdb.resolve(PREFLIGHT_NAMES.get(name, name.rpartition(":")[2])):
        listed.trainable_params = live.trainable_params
        yield listed
    if "huggingface" in spec:
        base = model.get_base_model() if "lora" in spec else model
        if shape := shape_from_config({**base.config.to_dict(), "architectures": [type(base).__name__]}):
            shape.has_lm_head |= spec["task"].endswith("-lm")
            if example.ndim == 2 and not example.is_floating_point():
                yield dataclasses.replace(live, shape=shape)
    for module in (model, _OneInput(model, inputs)):
        if saved := guard.measure_activation_bytes(module, example):
            # It counts activations at two bytes an element, and scales them to the run's precision.
            per_sample = int(saved / len(example) * 2 / weights_dtype(case).itemsize)
            yield dataclasses.replace(live, activation_bytes_per_sample=per_sample)


def preflight(case: Case) -> list[int]:
    """One estimate for each way that applies, less its terms for the context and for fragmentation."""
    from torch_preflight import vram

    training, model = case.section("training"), _on_meta(case)
    inputs = make_tensors(case, "inputs", largest_batch(case), case.section("dims"), "meta")
    example, *_ = inputs.values()
    momentum = _optimizer(case) == "sgd" and case.section("optimizer").get("args", {}).get("momentum")
    config = vram.RunConfig(
        batch_size=len(example),
        seq_len=example.shape[1] if example.ndim == 2 else None,
        image_size=example.shape[-1] if example.ndim == 4 else None,
        precision=vram.PrecisionMode(PREFLIGHT_PRECISIONS[training.get("precision", "fp32")]),
        optimizer=vram.OptimizerKind("sgd-momentum" if momentum else _optimizer(case)),
        gradient_checkpointing=bool(training.get("gradient_checkpointing")),
        flash_attention=case.config["model"].get("attention") != "eager",
    )
    parts = [vram.estimate(profile, config).breakdown for profile in _preflight_profiles(case, model, inputs)]
    if not (peaks := [part.total - part.cuda_context - part.fragmentation for part in parts if part.activations]):
        raise CannotExpress("none of its three ways gives the activations")
    return peaks


ESTIMATORS: dict[str, Callable[[Case], list[int]]] = {
    "MemTracker": lambda case: [memtracker.peak_bytes(case)],
    "torch-preflight": preflight,
    "accelerate": accelerate,
}
