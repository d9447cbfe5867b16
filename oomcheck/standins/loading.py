"""Lets a factory load weights as it always does, with nothing downloaded or read."""

import functools
import inspect
import os
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from oomcheck.cuda.rules import TORCH
from oomcheck.guesses import stated
from oomcheck.patching import patch, patch_on_import, when_imported, wrap, wrap_on_import
from oomcheck.standins import (
    flash_attn,
    flash_attn_package,
    real_bitsandbytes,
    real_deepspeed,
    transformers,
    triton_kernels,
)
from oomcheck.standins.annotator import annotator


class _NoWeights(OrderedDict[str, Any]):
    """Stands in for a checkpoint, and for any entry of one."""

    def __missing__(self, key: str) -> "_NoWeights":
        return _NoWeights()


def _no_weights(*args: Any, **kwargs: Any) -> _NoWeights:
    return _NoWeights()


def _load(original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint may hold settings that the factory needs, so one that exists is mapped, not read."""
    if not isinstance(file, str | os.PathLike):
        return original(file, "cpu", *args, **kwargs)
    if not os.path.exists(file):
        annotator().guess(
            stated(
                f"The checkpoint {os.fspath(file)} is not here. It is taken to hold only weights, loaded on the CPU."
            )
        )
        return _NoWeights()
    try:
        loaded = original(file, "cpu", *args, **{**kwargs, "mmap": True})
    except RuntimeError:
        loaded = original(file, "cpu", *args, **kwargs)
    on_gpu = isinstance(map_location, str | torch.device) and torch.device(map_location).type == "cuda"
    return tree_map_only(Tensor, lambda tensor: tensor.cuda(), loaded) if on_gpu else loaded


def _load_state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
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
    wrap(torch, "load", _load)
    patch(torch, "hub.load_state_dict_from_url", _no_weights)
    patch(nn.Module, "load_state_dict", _load_state_dict)
    for module, name, replacement in (
        ("torch.utils.model_zoo", "load_url", _no_weights),
        ("torchvision.models._api", "WeightsEnum.get_state_dict", _no_weights),
        ("timm.models._builder", "load_pretrained", _no_weights),
        ("safetensors.torch", "load_file", _no_weights),
        ("safetensors.torch", "load_model", lambda *args, **kwargs: ([], [])),
        ("diffusers.models.modeling_utils", "ModelMixin.from_pretrained", classmethod(_from_diffusers_config)),
        ("transformers.modeling_utils", "PreTrainedModel.from_pretrained", classmethod(transformers.from_pretrained)),
    ):
        patch_on_import(module, name, replacement)
    wrap_on_import("transformers.dynamic_module_utils", "get_cached_module_file", transformers.guard_remote_code)
