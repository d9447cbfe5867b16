"""Runs an installed bitsandbytes.

Its CUDA operators are Python around a C library, so only that library is left out.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from oomcheck.cuda.rules import KERNELS
from oomcheck.guesses import MEASURE_IT, doubt, stated
from oomcheck.integrations import placement
from oomcheck.integrations.bitsandbytes.optimizers import PAGED
from oomcheck.meta.layouts import Layout, dense_strides
from oomcheck.meta.state import current
from oomcheck.meta.storage import Device, Storage, new_tensor
from oomcheck.patching import patch, patch_all, patch_on_import, when_imported, wrap
from oomcheck.tracing.annotator import annotator
from oomcheck.tracing.patches.data_ptr import NativeCalls


class _NoLibrary:
    """Stands for the C library. Each of its functions succeeds at once."""

    compiled_with_cuda = True

    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *args: 0


_NO_OUTLIERS = doubt("LLM.int8() is taken to find no outlier columns, of which real models have a few.", MEASURE_IT)


def _as_rule(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*args: Any, **kwargs: Any) -> Any:
        """Runs the kernel's Python, and forgets the native calls and unknown branches that it makes.

        The addresses that it takes go to a library that allocates nothing. Its one branch looks for outliers, and
        becomes a bounded doubt.
        """
        tracing = current()
        calls, branches = len(tracing.part(NativeCalls)), dict(tracing.unknowns.branches)
        try:
            return kernel(*args, **kwargs)
        finally:
            del tracing.part(NativeCalls)[calls:]
            if tracing.unknowns.branches.keys() != branches.keys():
                # Outliers are columns of the operands, and their product is added to a copy of the result.
                operands = (each for each in args if isinstance(each, torch.Tensor))
                tracing.guess(_NO_OUTLIERS, 2 * sum(each.numel() * each.element_size() for each in operands))
            tracing.unknowns.branches = branches

    return rule


def _register(register: Callable[..., Any], name: str, device: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the decorator `register_kernel`, so that a kernel becomes its operator's rule.

    bitsandbytes uses it only as a decorator. A kernel for CUDA takes the place of the default one.
    """

    def note(kernel: Callable[..., Any]) -> Any:
        if device == "cuda" or (device == "default" and name not in KERNELS):
            KERNELS[name] = _as_rule(kernel)
        return register(name, device, *args, **kwargs)(kernel)

    return note


def _paged(*shape: int, dtype: torch.dtype = torch.float32, device: Any = None) -> Tensor:
    """A paged tensor that takes no room, since managed memory is outside PyTorch's allocator."""
    annotator().guess(stated(PAGED))
    with torch._C._DisableTorchDispatch():
        tensor = new_tensor(Layout(shape, dense_strides(shape), 0, dtype), Storage(None, None, Device.GPU), False)
    vars(tensor).update(is_paged=True, page_deviceid=0)
    return tensor


def _fuses(choose: Callable[..., bool], *args: Any) -> bool:
    """Whether the fused 4-bit product is used, which is never at symbolic sizes.

    The choice between that and dequantising first is tuned by size, and dequantising needs more.
    """
    return not any(type(value) is torch.SymInt for value in args) and choose(*args)


def _drop_library(extension: Any) -> None:
    patch(extension, "lib", _NoLibrary())
    vars(torch._C)["_cuda_getCurrentRawStream"] = lambda index: 0  # a CPU build of torch has none to replace


def _finish(package: Any) -> None:
    nothing = _NoLibrary().nothing
    # Unsloth calls the C library itself, with the addresses that this gives.
    patch(package.functional, "get_ptr", lambda tensor: None if tensor is None else ctypes.c_void_p())
    patch_all(package.functional, {"get_paged": _paged, "prefetch_tensor": nothing, "fill": lambda *_, **__: None})
    operators = import_module("bitsandbytes.backends.cuda.ops")  # it is left out where no card was seen
    if hasattr(operators, "_gemm_4bit_use_custom_fn"):
        wrap(operators, "_gemm_4bit_use_custom_fn", _fuses)


def install() -> None:
    patch_on_import("transformers.utils.quantization_config", "BitsAndBytesConfig.post_init", lambda self: None)
    when_imported("bitsandbytes.cextension", _drop_library)
    when_imported("bitsandbytes._ops", lambda module: wrap(module, "register_kernel", _register))
    when_imported("bitsandbytes", _finish)


def is_installed() -> bool:
    return find_spec("bitsandbytes") is not None


def _quantise(layer: Any) -> None:
    # For int8, transformers loads the weight onto the card, and then hands bitsandbytes a copy on the CPU.
    _loaded = layer.weight.data.cuda() if hasattr(layer.weight, "SCB") else None
    layer.weight = layer.weight.to("cuda")


def load_quantised(model: Any, asked: dict[str, Any]) -> None:
    """Has transformers' own quantiser swap the layers, and moves the model to the card. `asked` is its config."""
    config = import_module("transformers").BitsAndBytesConfig.from_dict(asked)
    quantiser = import_module("transformers.quantizers").AutoHfQuantizer.from_config(config, pre_quantized=False)
    before: dict[str, nn.Module] = dict(model.named_modules())
    quantiser.preprocess_model(model=model, device_map={"": 0})
    conversions = {}
    for name, layer in model.named_modules():
        plain: Any = before.get(name)
        if plain is not None and plain is not layer:
            weight = plain.weight.data if isinstance(plain, nn.Linear) else plain.weight.data.T
            settings = {key: value for key, value in vars(layer.weight).items() if key not in ("CB", "SCB")}
            layer.weight = type(layer.weight)(weight, requires_grad=False, **settings)
            layer.bias = plain.bias
            conversions[id(layer.weight)] = partial(_quantise, layer)
    placement.load_onto_card(model, conversions, 0.5 if config.load_in_4bit else 1)
    model.hf_quantizer = quantiser
    quantiser.postprocess_model(model)
