"""diffusers: models without their weights, and pipelines that sample in a few steps."""

import functools
import inspect
from typing import Any

from torch import nn

from oomcheck.guesses import MEASURE_IT, stated, upper_bound
from oomcheck.integrations import placement
from oomcheck.integrations.transformers import device_map
from oomcheck.meta.state import current
from oomcheck.patching import patch_on_import, when_imported, wrap, wrap_on_import
from oomcheck.tracing.annotator import annotator

_DENOISING_STEPS = 6
"""The steps that are traced. All allocate alike, once a multistep scheduler has its history of up to four."""
_UNQUANTISED = upper_bound(
    "A diffusers model that is loaded with a `quantization_config` is counted at its unquantised size.", MEASURE_IT
)


def _from_pretrained(cls: Any, pretrained_model_name_or_path: str, **options: Any) -> Any:
    """Takes the place of `ModelMixin.from_pretrained`: builds the model from its config, and places it."""
    hub = {key: options[key] for key in ("subfolder", "revision", "token", "cache_dir") if key in options}
    overrides = {key: value for key, value in options.items() if key in inspect.signature(cls.__init__).parameters}
    model = cls.from_config(cls.load_config(pretrained_model_name_or_path, **hub), **overrides).eval()
    if dtype := options.get("dtype") or options.get("torch_dtype"):
        placement.widen(nn.Module.to(model, dtype), getattr(model, "_keep_in_fp32_modules", None) or ())
    if is_quantised := options.get("quantization_config") is not None:
        annotator().guess(_UNQUANTISED)
    if is_quantised or device_map.names_a_card(options.get("device_map")):
        placement.load_onto_card(model)
    return (model, placement.nothing_amiss()) if options.get("output_loading_info") else model


def _allow_the_card(pipelines: Any) -> None:
    """Lets a pipeline take `device_map="cuda"`. The module may have looked for a card before any trace began."""
    getattr(pipelines, "SUPPORTED_DEVICE_MAP", []).append("cuda")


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
    when_imported("diffusers.pipelines.pipeline_utils", _allow_the_card)
    wrap_on_import("diffusers.pipelines.pipeline_utils", "DiffusionPipeline.register_modules", _register_modules)


def skip_weights() -> None:
    patch_on_import("diffusers.models.modeling_utils", "ModelMixin.from_pretrained", classmethod(_from_pretrained))
