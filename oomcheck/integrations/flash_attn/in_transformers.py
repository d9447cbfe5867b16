"""Hugging Face's `flash_attention_2` without flash-attn. PyTorch ships the same kernel, so that one is called."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from oomcheck.errors import InputError
from oomcheck.guesses import stated
from oomcheck.patching import patch, when_imported, wrap
from oomcheck.releases import release_of
from oomcheck.tracing.annotator import annotator

NAME = "flash_attention_2"
_KEY = "model.attention"


def _attend(
    query_states: Tensor,
    key_states: Tensor,
    value_states: Tensor,
    attention_mask: Tensor | None = None,
    *args: Any,
    dropout: float = 0.0,
    target_dtype: torch.dtype | None = None,
    **kwargs: Any,
) -> Tensor:
    """Takes the place of `_flash_attention_forward`.

    Tensors are [batch, length, heads, width]. Causality and windows change no allocation.
    """
    parts = [query_states, key_states, value_states]
    if target_dtype and query_states.dtype == torch.float32:
        parts = [part.to(target_dtype) for part in parts]
    if parts[0].dtype not in (torch.float16, torch.bfloat16):
        raise InputError(f"{NAME} runs only in half precision", "Set `training.precision` to bf16 or fp16.", key=_KEY)
    if attention_mask is not None:
        annotator().guess(
            stated(f"{NAME} copies a padded batch without its padding; the copies are counted at full size.")
        )
        parts = [part.clone(memory_format=torch.contiguous_format) for part in parts]
    width = query_states.shape[-1]
    parts = [(pad(part, (0, -width % 8)) if width % 8 else part).transpose(1, 2) for part in parts]
    output = torch.ops.aten._scaled_dot_product_flash_attention.default(*parts, dropout)[0].transpose(1, 2)
    output = output[..., :width] if width % 8 else output
    return output.contiguous() if attention_mask is None else output.clone(memory_format=torch.contiguous_format)


def replace_kernel(module: Any) -> None:
    """Makes `transformers.modeling_flash_attention_utils` call PyTorch's kernel."""
    patch(module, "_flash_attention_forward", _attend)


def _accept(model_class: type, is_supported: bool) -> str:
    """The implementation's name, if the model and the card can run it. The package may be missing."""
    if not is_supported:
        raise InputError(f"{model_class.__name__} does not support {NAME}", "Use sdpa or eager.", key=_KEY)
    if torch.cuda.get_device_capability() < (8, 0):
        raise InputError(f"{NAME} needs an Ampere card or a newer one", "Use sdpa on this card.", key=_KEY)
    annotator().guess(stated(f"{NAME} is counted as PyTorch's own build of the same kernel."))
    return NAME


def _choose(original: Any, model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
    if attn_implementation == NAME:
        return _accept(type(model), model._supports_flash_attn)
    return original(model, attn_implementation, *args, **kwargs)


def _enable(model_class: Any, config: Any, **_: Any) -> Any:
    config._attn_implementation = _accept(model_class, model_class._supports_flash_attn_2)
    return config


def skip_package_check(module: Any) -> None:
    """Makes `transformers.modeling_utils` accept `flash_attention_2` without the package."""
    if release_of("transformers") >= (4, 54):
        wrap(module, "PreTrainedModel._check_and_adjust_attn_implementation", _choose)
    else:
        patch(module, "PreTrainedModel._check_and_enable_flash_attn_2", classmethod(_enable))


def install() -> None:
    when_imported("transformers.modeling_flash_attention_utils", replace_kernel)
    when_imported("transformers.modeling_utils", skip_package_check)
