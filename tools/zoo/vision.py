"""Every torchvision classifier in fp32, and one architecture of each timm family under fp16 autocast."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

BATCH_SIZE = 32
TIMM_FAMILIES = 100
SIZE_WORDS = (r"tiny|_ti?(_|$)|_t\d", r"small|_s(_|$|\d)|nano|mini", r"(?<!\d)(18|26|50)(?!\d)|_100|[abm]1$", r"base")
"""The first of these that a family has picks its modest member."""


def makers() -> dict[str, Callable[[], dict[str, Any]]]:
    import timm
    import torchvision

    classifiers = torchvision.models.list_models(torchvision.models)
    members = [modest_member(timm.list_models(module=family)) for family in timm.list_modules()[:TIMM_FAMILIES]]
    return {
        **{f"torchvision/{name}": partial(torchvision_job, name) for name in classifiers},
        **{f"timm/{name}": partial(timm_job, name) for name in members},
    }


def modest_member(names: list[str]) -> str:
    def rank(name: str) -> tuple[bool, int, int]:
        word = next((i for i, pattern in enumerate(SIZE_WORDS) if re.search(pattern, name)), len(SIZE_WORDS))
        return name.startswith("test_") or "_enc" in name, word, len(name)

    return min(names, key=rank)


def torchvision_job(name: str) -> dict[str, Any]:
    import torchvision

    model: dict[str, Any] = {"factory": f"torchvision.models:{name}"}
    if "aux_logits" in inspect.getsource(torchvision.models.get_model_builder(name)):
        model |= {"output": 0, "args": {"init_weights": False}}
    weights = next(iter(torchvision.models.get_model_weights(name)))
    side = 299 if weights.transforms().crop_size == [299] else 224
    return classification(model, (3, side, side), "fp32")


def timm_job(name: str) -> dict[str, Any]:
    import timm

    model = {"factory": "timm:create_model", "args": {"model_name": name, "num_classes": 1000}}
    return classification(model, timm.get_pretrained_cfg(name).input_size, "fp16-mixed")


def classification(model: dict[str, Any], image: tuple[int, ...], precision: str) -> dict[str, Any]:
    return {
        "model": model,
        "batch_size": BATCH_SIZE,
        "inputs": {"x": {"shape": ["batch", *image]}},
        "targets": {"labels": {"shape": ["batch"], "dtype": "int64"}},
        "loss": "cross_entropy",
        "training": {"precision": precision},
    }
