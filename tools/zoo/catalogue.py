"""The list of jobs."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from tools.zoo import huggingface, vision

COMMON = {
    # Plain SGD has no state, so the peak is where the activations are and not in the optimizer's step.
    "optimizer": {"name": "sgd", "args": {"lr": 0.01}},
    "gpu": {"name": "a100-80gb", "memory": "2048GiB", "cudnn_scratch_scale": 0},
}


def jobs(patterns: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
    """oomcheck configs by name, such as `timm/convnext_tiny`. With patterns, only the names that match or hold one."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    makers = {**vision.makers(), **huggingface.makers()}
    configs = {name: make() for name, make in makers.items() if not patterns or matches(name, patterns)}
    return {
        name: {**config, **COMMON, "training": {**config["training"], "max_steps": 2}}
        for name, config in configs.items()
    }


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern if "*" in pattern else f"*{pattern}*") for pattern in patterns)
