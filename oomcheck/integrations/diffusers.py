"""diffusers: models without their weights, and pipelines that sample in a few steps."""

import functools
import inspect
from typing import Any

from torch import nn

from oomcheck.guesses import stated
from oomcheck.meta.state import current
from oomcheck.patching import patch_on_import, wrap, wrap_on_import

_DENOISING_STEPS = 6
"""The steps that are traced. All allocate alike, once a multistep scheduler has its history of up to four."""


def _from_config(cls: Any, name: str, **options: Any) -> Any:
    passed = {key: options[key] for key in ("subfolder", "revision", "token", "cache_dir") if key in options}
    model = cls.from_config(cls.load_config(name, **passed)).eval()
    dtype = options.get("dtype") or options.get("torch_dtype")
    return nn.Module.to(model, dtype) if dtype else model


def _sample_briefly(call: Any, pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(call).bind(pipeline, *args, **kwargs)
    given.apply_defaults()
    steps = given.arguments.get("num_inference_steps")
    if isinstance(steps, int) and steps > _DENOISING_STEPS:
        given.arguments["num_inference_steps"] = _DENOISING_STEPS
        current().guess(stated(f"Of the {steps:,} steps of the diffusion pipeline, {_DENOISING_STEPS} were traced."))
    return call(*given.args, **given.kwargs)


@functools.cache
def _shorten(kind: type) -> None:
    if "__call__" in vars(kind):
        wrap(kind, "__call__", _sample_briefly)


def _register_modules(original: Any, pipeline: Any, **modules: Any) -> Any:
    """Shortens the sampling of a pipeline's class.

    Every pipeline calls this as it is made. Each has a loop of its own, over a tensor, so none can be moved on.
    """
    _shorten(pipeline.__class__)
    return original(pipeline, **modules)


def install() -> None:
    wrap_on_import("diffusers.pipelines.pipeline_utils", "DiffusionPipeline.register_modules", _register_modules)


def skip_weights() -> None:
    patch_on_import("diffusers.models.modeling_utils", "ModelMixin.from_pretrained", classmethod(_from_config))
