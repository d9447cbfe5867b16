"""The few places where the compiler, working on fake CUDA tensors, would ask a driver or time a card."""

from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.compile_fx
import torch.utils._triton
from torch import Tensor
from torch._dynamo import device_interface
from torch._inductor import config, scheduler
from torch._inductor.fx_passes import joint_graph, pad_mm
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from oomcheck.cuda.rules import COMPOSITES, TORCH
from oomcheck.guesses import upper_bound
from oomcheck.meta.state import current
from oomcheck.patching import patch, patch_all, require, wrap

_libraries: list[Any] = []
_ASKED_OF_THE_INTERFACE = """
    current_device set_device device_count synchronize get_device_properties is_bf16_supported current_stream
"""


class _OnHost(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return function(*args, **{**kwargs, "device": torch.device("cpu")} if "device" in kwargs else kwargs)


def _fold_on_host(fold: Callable[..., Any], folder: Any) -> Any:
    """Runs Inductor's constant folding on the CPU, since it really computes, with tensors of one element."""
    with _OnHost():
        return fold(folder)


def _pads(match: Any, first: Tensor, second: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether a product is padded. Inductor pads an unaligned one that is bound by arithmetic, if that times faster."""
    sizes = (*first.shape[-2:], second.shape[-1])
    alignment = pad_mm.get_alignment_size(first)
    if not any(isinstance(size, int) and alignment and size % alignment for size in sizes):
        return False
    rows, inner, columns = pad_mm.hint_symbols(sizes)
    if not config.force_shape_pad and not pad_mm.is_mm_compute_bound(rows, inner, columns, first.dtype):
        return False
    if current().unknowns.least_sizes:
        return False
    current().guess(
        upper_bound(
            "Inductor pads a matrix product of unaligned sizes if that times faster, and the copies are counted.",
            "Round the sizes up to a multiple of 8, or set `torch._inductor.config.shape_padding = False`.",
        )
    )
    return True


def _convolution_format(given: Tensor, weight: Tensor, backend: Any) -> torch.memory_format:
    formats = map(torch._prims_common.suggest_memory_format, (given, weight))
    return next((each for each in formats if each != torch.contiguous_format), torch.contiguous_format)


def _choose_kernels_as_the_card_would() -> None:
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", COMPOSITES["aten::scaled_dot_product_attention"], "AutogradCUDA")
    _libraries.append(library)
    cudnn = require(torch._C, "_ConvBackend.Cudnn")
    patch(torch._C, "_select_conv_backend", lambda *args, **kwargs: cudnn)
    patch(torch._C, "_conv_determine_backend_memory_format", _convolution_format)
    patch(pad_mm, "_should_pad", _pads)


def _describe_the_card() -> None:
    patch_all(torch.cuda, {"_exchange_device": lambda index: 0, "_maybe_exchange_device": lambda index: 0})
    interface = device_interface.CudaInterface
    for name in _ASKED_OF_THE_INTERFACE.split():
        patch(interface, name, staticmethod(getattr(torch.cuda, name)))
    patch(interface, "device", torch.cuda.device)
    patch(interface, "raise_if_triton_unavailable", staticmethod(lambda device=None: None))


def _write_kernels_without_triton() -> None:
    """Tells Inductor that Triton is there. It writes Triton source as text, and needs no more of the package."""
    patch(torch.utils._triton, "triton_hash_with_backend", lambda: "none")
    patch(scheduler, "has_triton", lambda: True)
    patch(pad_mm, "has_triton" if TORCH < (2, 16) else "has_triton_for_device", lambda *device: True)


def install() -> None:
    wrap(joint_graph.UniformValueConstantFolder, "run", _fold_on_host)
    patch(fake_tensor, "init_gpu_context", lambda device: None)
    patch(fake_tensor.FakeTensorMode, "avoid_device_init", True)
    _choose_kernels_as_the_card_would()
    _describe_the_card()
    _write_kernels_without_triton()
    # No worker builds a kernel, and no cache is read or written: a real card must never meet these choices.
    patch_all(config, {"compile_threads": 1, "force_disable_caches": True, "cpp.vec_isa_ok": False})
    patch_all(config, {"size_asserts": False, "alignment_asserts": False})
