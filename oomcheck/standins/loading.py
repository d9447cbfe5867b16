"""Lets a factory load weights as it always does, with nothing downloaded or read."""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from oomcheck.cuda.rules import TORCH
from oomcheck.patching import patch, patch_on_import, when_imported, wrap, wrap_on_import
from oomcheck.standins import (
    checkpoints,
    flash_attn,
    flash_attn_package,
    real_bitsandbytes,
    real_deepspeed,
    safetensors_files,
    transformers,
    triton_kernels,
)
from oomcheck.standins.annotator import annotator
from oomcheck.standins.no_weights import NoWeights, no_weights


def _load_state_dict(
    original: Any, module: nn.Module, state_dict: Any, strict: bool = True, assign: bool = False
) -> Any:
    """Copying into the weights allocates nothing, so that is left out. With `assign` they are replaced."""
    if isinstance(state_dict, NoWeights):
        state_dict.stand_for(module)
    elif assign:
        original(module, state_dict, strict=False, assign=True)
    return nn.modules.module._IncompatibleKeys([], [])


def _script(function: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript cannot take symbolic sizes, so the Python that it would compile runs in its place."""
    if isinstance(function, nn.Module):  # a class of its own, so that a copy of the module does not call the original
        kind = type(function)
        function.__class__ = type(kind.__name__, (kind,), {"forward": _script(kind.forward)})
    if not inspect.isroutine(function):
        return function

    @functools.wraps(function)
    def scripted(*args: Any, **kwargs: Any) -> Any:
        with annotator().scripted(function.__qualname__):
            return function(*args, **kwargs)

    return scripted


def _from_diffusers_config(cls: Any, name: str, **options: Any) -> Any:
    passed = {key: options[key] for key in ("subfolder", "revision", "token", "cache_dir") if key in options}
    model = cls.from_config(cls.load_config(name, **passed)).eval()
    dtype = options.get("dtype") or options.get("torch_dtype")
    return nn.Module.to(model, dtype) if dtype else model


@functools.cache
def install() -> None:
    """For the tracer, which can run no kernel."""
    for library in (triton_kernels, real_bitsandbytes, real_deepspeed):
        library.install()
    if TORCH >= (2, 15):  # `torch.jit.script` is gone by 2.16, and fvcore still calls it as it is imported
        vars(torch.jit).setdefault("script", _script)
    patch(torch, "jit.script", _script)
    patch_on_import("transformers.utils.quantization_config", "BitsAndBytesConfig.post_init", lambda self: None)
    replace_flash_attn()
    skip_weights()


def replace_flash_attn() -> None:
    flash_attn_package.install()
    when_imported("transformers.modeling_flash_attention_utils", flash_attn.replace_kernel)
    when_imported("transformers.modeling_utils", flash_attn.skip_package_check)


def skip_weights() -> None:
    checkpoints.install()
    safetensors_files.install_loading()
    patch(torch, "hub.load_state_dict_from_url", no_weights)
    wrap(nn.Module, "load_state_dict", _load_state_dict)
    for module, name, replacement in (
        ("torch.utils.model_zoo", "load_url", no_weights),
        ("torchvision.models._api", "WeightsEnum.get_state_dict", no_weights),
        ("timm.models._builder", "load_pretrained", no_weights),
        ("diffusers.models.modeling_utils", "ModelMixin.from_pretrained", classmethod(_from_diffusers_config)),
        ("transformers.modeling_utils", "PreTrainedModel.from_pretrained", classmethod(transformers.from_pretrained)),
    ):
        patch_on_import(module, name, replacement)
    wrap_on_import("transformers.dynamic_module_utils", "get_cached_module_file", transformers.guard_remote_code)
