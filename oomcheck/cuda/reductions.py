"""Reductions and scans. One that is split among thread blocks stages their partial results in memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.rules import (
    HALF,
    accumulator,
    composite,
    empty,
    empty_like,
    kernel,
    multiprocessors,
    scratch,
    threads_per_multiprocessor,
)
from oomcheck.meta.symbolic.sizes import Size, ceil_div, choose, hint, larger, smaller

aten = torch.ops.aten
_THREADS, _WARP = 512, 32


def _dims(tensor: Tensor, dim: int | Sequence[int] | None) -> set[int]:
    every = range(tensor.dim())
    chosen = [dim] if isinstance(dim, int) else dim
    return {every[each] for each in chosen} if chosen and every else set(every)


def _reduced(tensor: Tensor, dims: set[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    return empty([1 if d in dims else size for d, size in enumerate(tensor.shape) if keepdim or d not in dims], dtype)


def _runs(tensor: Tensor, dims: Sequence[int]) -> list[tuple[Size, Size]]:
    """(length, stride) of the dimensions, the fastest first, with neighbours in memory joined."""
    runs: list[tuple[Size, Size]] = []
    for dim in sorted(dims, key=lambda d: (hint(tensor.stride(d)), -d)):
        size, stride = tensor.shape[dim], tensor.stride(dim)
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif not isinstance(size, int) or size != 1:
            runs.append((size, stride))
    return runs


def power_of_two(value: Size, most: Size) -> Size:
    """The largest one that is at most both."""
    result = 1
    for exponent in range(1, 10):
        result = choose(value >= 2**exponent, 2**exponent, result)
    return smaller(result, most)


def stage(tensor: Tensor, dims: set[int], partial_bytes: int, wanted: Size = 1) -> None:
    """Follows how PyTorch lays a reduction out on the card, without guards on the sizes."""
    inner, outer = _runs(tensor, sorted(dims)), _runs(tensor, sorted(set(range(tensor.dim())) - dims))
    if not inner or not hint(tensor.numel()):
        return
    inputs, outputs = (math.prod(size for size, _ in runs) for runs in (inner, outer))
    along_rows = not outer or hint(inner[0][1]) < hint(outer[0][1])
    across, down, vector = inputs, outputs, 1
    if along_rows and len(inner) == 1 and inner[0][1] == 1:
        across = choose(inputs >= 128, inputs // (8 if tensor.dtype in HALF else 4), inputs)
    elif not along_rows:
        if outer[0][1] == 1:
            vector = 4
            for size in (outer[0][0], *(stride for _, stride in (*inner, *outer[1:]))):
                vector = smaller(vector, choose(size % 4 == 0, 4, choose(size % 2 == 0, 2, 1)))
        across, down = outputs // vector, inputs
    most = _THREADS // vector
    across, down = power_of_two(across, most), power_of_two(down, most)
    height = smaller(down, most // smaller(across, _WARP))
    width = smaller(across, most // height)
    in_row = width if along_rows else 1
    each = ceil_div(inputs, in_row * height)
    blocks = outputs if along_rows else ceil_div(outputs // vector, width)
    target = multiprocessors() * (threads_per_multiprocessor() // (width * height))
    split = larger(smaller(ceil_div(target, blocks), ceil_div(each, 16)), ceil_div(each, 256))
    staged = choose((each >= 256) & (blocks <= target) & (split > 1), wanted, 0)
    _partials = scratch(staged * partial_bytes * outputs * split * (1 if along_rows else width * vector))
    _semaphores = scratch(staged * 4 * blocks)


def _reduce(tensor: Tensor, dim: Any, keepdim: bool, dtype: torch.dtype, partials: int = 1) -> Tensor:
    dims = _dims(tensor, dim)
    result = _reduced(tensor, dims, keepdim, dtype)
    if tensor.dtype != dtype and not (tensor.dtype in HALF and dtype == torch.float32):
        tensor = empty_like(tensor, dtype)
    stage(tensor, dims, accumulator(dtype).itemsize * partials)
    return result


def _summed(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.int64


@kernel("sum", "sum.dim_IntList", "mean", "mean.dim", "prod", "prod.dim_int", "nansum")
def _sum(tensor: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _reduce(tensor, dim, keepdim, dtype or _summed(tensor.dtype))


@kernel("amax", "amin", "max", "min")
def _extreme(tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    result = _reduced(tensor, _dims(tensor, dim), keepdim, tensor.dtype)
    stage(tensor, _dims(tensor, dim), tensor.dtype.itemsize)
    return result


@kernel("any", "any.dim", "any.dims", "all", "all.dim", "all.dims")
def _truth(tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    result = _reduced(tensor, _dims(tensor, dim), keepdim, tensor.dtype if tensor.dtype == torch.uint8 else torch.bool)
    stage(tensor, _dims(tensor, dim), 1)
    return result


@kernel("max.dim", "min.dim")
def _extreme_and_place(tensor: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _reduced(tensor, _dims(tensor, dim), keepdim, tensor.dtype), _device(tensor, dim, keepdim)


@kernel("argmax", "argmin")
def _device(tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    result = _reduced(tensor, _dims(tensor, dim), keepdim, torch.int64)
    stage(tensor, _dims(tensor, dim), 16)
    return result


@kernel("linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", "norm.Scalar", "norm.ScalarOpt_dtype")
def _norm(tensor: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if tensor.is_complex():
        return _reduced(tensor, _dims(tensor, dim), keepdim, tensor.dtype.to_real())
    return _reduce(tensor, dim, keepdim, dtype or tensor.dtype)


@kernel("var.correction", "std.correction")
def _spread(tensor: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(tensor, dim, keepdim, tensor.dtype, partials=4)


@kernel("var_mean.correction", "std_mean.correction")
def _spread_and_mean(tensor: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return _reduced(tensor, _dims(tensor, dim), keepdim, tensor.dtype), _spread(tensor, dim, correction, keepdim)


@kernel("logsumexp")
def _logsumexp(tensor: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    result = _reduced(tensor, _dims(tensor, dim), keepdim, tensor.dtype)
    largest = tensor.amax(list(dim), True)
    largest.abs().eq(0)
    stage(tensor - largest, _dims(tensor, dim), accumulator(tensor.dtype).itemsize)
    return result


@kernel("cumsum", "cumprod", "logcumsumexp")
def _scan(tensor: Tensor, dim: int, dtype: Any = None) -> Tensor:
    result = empty(tensor.shape, dtype or _summed(tensor.dtype))
    (tensor if tensor.dtype == result.dtype else empty_like(tensor, result.dtype)).contiguous()
    return result


@kernel("cummax", "cummin")
def _running_extreme(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    results = empty(tensor.shape, tensor.dtype), empty(tensor.shape, torch.int64)
    tensor.contiguous()
    return results


@kernel("_foreach_norm.Scalar")
def _norms(tensors: Sequence[Tensor], order: Any = 2, dtype: Any = None) -> list[Tensor]:
    chunks = max(hint(ceil_div(tensor.numel(), 65536)) for tensor in tensors)
    _partials = scratch(4 * len(tensors) * chunks)
    return [empty((), dtype or tensor.dtype) for tensor in tensors]


def _fused_cast(operator: Any) -> Any:
    """From fp16, and from nothing else, softmax writes fp32 without casting its input."""

    def rule(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        return (
            operator(tensor, dim, True) if (tensor.dtype, dtype) == (torch.float16, torch.float32) else NotImplemented
        )

    return rule


composite("softmax.int")(_fused_cast(aten._softmax.default))
composite("log_softmax.int")(_fused_cast(aten._log_softmax.default))


@kernel("_softmax", "_log_softmax")
def _softmax(tensor: Tensor, dim: int, half_to_float: bool) -> Tensor:
    result = empty(tensor.shape, torch.float32 if half_to_float else tensor.dtype)
    tensor.contiguous()
    return result


@kernel("_log_softmax_backward_data")
def _log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    result = empty(gradient.shape, dtype)
    _gradient, _output = gradient.contiguous(), output.contiguous()
    return result


@kernel("_softmax_backward_data")
def _softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    result = empty(gradient.shape, dtype)
    product = gradient * output
    _product, _output = product.contiguous(), output.contiguous()
    return result
