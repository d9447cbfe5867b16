"""The tables of rules, and the vocabulary that rules are written in.

A kernel rule is the CUDA kernel with the arithmetic left out: it makes the same tensors in the same order, and
Python's reference counts free them as C++ would. It must depend only on its arguments' layouts, since it runs once
for each. A composite rule replaces an operator above autograd, where PyTorch chooses among kernels by device.

Each rule names the function that it follows. Paths start at aten/src/ATen/native/ in PyTorch's repository, and names
are those of release 2.6. Where 2.14 allocates differently on the mock GPU, the rule follows the mock GPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from oomcheck.meta.layouts import Layout, dense_strides, format_order, like
from oomcheck.meta.ledger import Request
from oomcheck.meta.state import current
from oomcheck.meta.storage import Device, Storage, device_of, is_meta, new_tensor
from oomcheck.meta.symbolic.sizes import Size
from oomcheck.releases import release_of
from oomcheck.trace.format import Certainty
from oomcheck.trace.labels import Category

Rule = TypeVar("Rule", bound=Callable[..., Any])
KERNELS: dict[str, Callable[..., Any]] = {}
COMPOSITES: dict[str, Callable[..., Any]] = {}
_CUDNN_OF_WHEELS = (((2, 14), (9, 24, 0)), ((2, 12), (9, 20, 0)), ((2, 11), (9, 19, 0)), ((0, 0), (9, 10, 2)))
TORCH = release_of("torch")
HALF = (torch.float16, torch.bfloat16)
aten = torch.ops.aten


def registrar(table: dict[str, Callable[..., Any]], names: Sequence[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            if qualified in table:
                raise ValueError(f"{qualified} has a rule already")
            table[qualified] = rule
        return rule

    return register


def kernel(*names: str) -> Callable[[Rule], Rule]:
    """Registers a kernel rule for operators such as `sum.dim_IntList`."""
    return registrar(KERNELS, names)


def composite(*names: str) -> Callable[[Rule], Rule]:
    """Registers a composite rule. It returns NotImplemented to leave a call to PyTorch."""
    return registrar(COMPOSITES, names)


def allocate(layout: Layout, request: Request | None = None) -> Tensor:
    ledger = current().ledger
    with torch._C._DisableTorchDispatch():
        return new_tensor(layout, Storage(ledger, ledger.allocate(request or Request.of(layout)), Device.GPU), False)


def empty(shape: Sequence[Size], dtype: torch.dtype, memory_format: torch.memory_format | None = None) -> Tensor:
    return permuted(shape, dtype, format_order(len(shape), memory_format))


def permuted(shape: Sequence[Size], dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """A dense tensor whose dimensions lie in this order, the fastest first."""
    return allocate(Layout(tuple(shape), dense_strides(shape, order), 0, dtype))


def empty_like(
    tensor: Tensor, dtype: torch.dtype | None = None, memory_format: torch.memory_format | None = None
) -> Tensor:
    return allocate(like(tensor, dtype, memory_format))


def scratch(
    size: Size,
    certainty: Certainty = Certainty.EXACT,
    spread: float = 1.0,
    category: Category | None = Category.WORKSPACE,
) -> Tensor:
    """Raw bytes. A size of 0 takes nothing, so `choose` can make a buffer conditional without a guard."""
    return allocate(Layout((1,), (1,), 0, torch.uint8), Request(size, (), torch.uint8, category, certainty, spread))


def noted(shape: Sequence[Size], dtype: torch.dtype, note: str) -> Tensor:
    """A tensor with a sentence that the report shows when it fails or dominates."""
    layout = Layout(tuple(shape), dense_strides(shape), 0, dtype)
    return allocate(layout, Request.of(layout)._replace(note=note))


def on_gpu(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and is_meta(tensor) and device_of(tensor) is Device.GPU


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which a kernel sums numbers of this type."""
    return torch.float32 if dtype in HALF else dtype


def capability() -> tuple[int, int]:
    return current().gpu.capability


def multiprocessors() -> int:
    return current().gpu.multiprocessors


def threads_per_multiprocessor() -> int:
    """Follows CUDA_MAX_THREADS_PER_SM in torch/headeronly/macros/Macros.h, of 2.14."""
    version = capability()
    return 1024 if version == (7, 5) else 1536 if (8, 6) <= version < (9, 0) or version >= (12, 0) else 2048


@functools.cache
def cudnn_version() -> tuple[int, ...]:
    """That of the installed cuDNN. On a build without one, that of the release's wheels on PyPI."""
    if torch._C._has_cudnn:
        return tuple(torch._C._cudnn.getRuntimeVersion())  # type: ignore[attr-defined]
    return next(version for release, version in _CUDNN_OF_WHEELS if release <= TORCH)


def kernel_settings() -> tuple[object, ...]:
    """The global switches that a kernel rule may read. A recording holds only for the values that it was made with."""
    return (
        torch._C._get_cudnn_enabled(),
        torch._C._get_cudnn_benchmark(),
        torch._C._get_deterministic_algorithms(),
        torch._C._get_deterministic_algorithms_warn_only(),
        torch.get_default_dtype(),
    )


def in_place_adds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a composite operator that adds in place on a GPU, but not on meta tensors."""
    tracing = current()
    before, tracing.in_place = tracing.in_place, True
    try:
        return function(*args, **kwargs)
    finally:
        tracing.in_place = before
