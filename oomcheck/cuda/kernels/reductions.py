"""Reductions and scans. One that is split among thread blocks stages their partial results in memory."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload

from oomcheck.cuda.kernels import cub
from oomcheck.cuda.rules import (
    HALF,
    accumulator,
    aten,
    composite,
    empty,
    empty_like,
    kernel,
    multiprocessors,
    scratch,
    threads_per_multiprocessor,
)
from oomcheck.meta.symbolic.sizes import Size, ceil_div, choose, hint, larger, smaller

Dims = int | Sequence[int] | None
_THREADS, _WARP = 512, 32
"""MAX_NUM_THREADS in cuda/Reduce.cuh, and the threads of a warp."""


def _dims(tensor: Tensor, dim: Dims) -> set[int]:
    every = range(tensor.dim())
    chosen = [dim] if isinstance(dim, int) else dim
    return {every[each] for each in chosen} if chosen and every else set(every)


def reduced(tensor: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype) -> Tensor:
    """A new tensor with the shape of the reduction's result."""
    dims = _dims(tensor, dim)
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
    """The largest power of two, up to 512, that is at most `value`; or `most`, if that is less."""
    result = 1
    for exponent in range(1, 10):
        result = choose(value >= 2**exponent, 2**exponent, result)
    return smaller(result, most)


def stage(tensor: Tensor, dims: set[int], partial_bytes: int, wanted: Size = 1) -> None:
    """Takes the buffers of a reduction that is split among blocks, if `wanted` is 1, with no guard on the sizes.

    Follows setReduceConfig and global_memory_size in cuda/Reduce.cuh, whose constants these are.
    """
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


def _reduce(tensor: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype, partials: int = 1) -> Tensor:
    """A result, and a cast copy of the input unless the kernel casts as it reads.

    Follows make_reduction in ReduceOpsUtils.h.
    """
    dims = _dims(tensor, dim)
    result = reduced(tensor, dim, keepdim, dtype)
    if tensor.dtype != dtype and not (tensor.dtype in HALF and dtype == torch.float32):
        tensor = empty_like(tensor, dtype)
    stage(tensor, dims, accumulator(dtype).itemsize * partials)
    return result


def _summed(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.int64


@kernel("sum", "sum.dim_IntList", "mean", "mean.dim", "prod", "prod.dim_int", "nansum")
def _sum(tensor: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """Follows sum_out in ReduceOps.cpp, and its twins."""
    return _reduce(tensor, dim, keepdim, dtype or _summed(tensor.dtype))


@kernel("max", "min")
def _extreme_of_all(tensor: Tensor) -> Tensor:
    """Follows max and min in ReduceAllOps.cpp."""
    result = empty((), tensor.dtype)
    dense = tensor.contiguous()
    stage(dense, _dims(tensor, None), tensor.dtype.itemsize)
    return result


@kernel("amax", "amin")
def _extreme(tensor: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Follows amax_out in ReduceOps.cpp."""
    result = reduced(tensor, dim, keepdim, tensor.dtype)
    stage(tensor, _dims(tensor, dim), tensor.dtype.itemsize)
    return result


@kernel("aminmax")
def _both_extremes(tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Follows aminmax_out in ReduceOps.cpp."""
    results = reduced(tensor, dim, keepdim, tensor.dtype), reduced(tensor, dim, keepdim, tensor.dtype)
    read = tensor.contiguous() if dim is None else tensor
    stage(read, _dims(tensor, dim), 2 * tensor.dtype.itemsize)
    return results


@kernel("count_nonzero.dim_IntList")
def _count(tensor: Tensor, dim: Dims) -> Tensor:
    """Follows count_nonzero_cuda in TensorAdvancedIndexing.cpp."""
    return _sum(tensor != 0, dim)


@kernel("hash_tensor")
def _hash(tensor: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    """A reduction to 64 bits, as read off the mock GPU."""
    result = reduced(tensor, dim, keepdim, torch.uint64)
    stage(tensor, _dims(tensor, dim), 8)
    return result


@kernel("trace")
def _trace(matrix: Tensor) -> Tensor:
    """Follows trace_cuda in cuda/TriangularOps.cu."""
    return _sum(matrix.diagonal())


@kernel("renorm")
def _renorm(tensor: Tensor, order: float, dim: int, most: float) -> Tensor:
    """Follows renorm_out in Normalization.cpp."""
    result, others = empty(tensor.shape, tensor.dtype), [d for d in range(tensor.dim()) if d != dim % tensor.dim()]
    norms = _norm(tensor, order, others, True, accumulator(tensor.dtype))
    if norms.dtype != tensor.dtype:
        empty_like(norms, tensor.dtype)
    return result


def _segment_tables(data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int) -> list[Tensor]:
    """Both the lengths and the offsets, one made from the other. From cuda/SegmentReduce.cu."""
    if offsets is not None:
        return [dense := offsets.contiguous(), dense[..., 1:] - dense[..., 1:]]
    dense = cast(Tensor, lengths).contiguous()
    return [dense, aten.cat.default([dense.new_zeros((*dense.shape[:-1], 1)), dense], axis).cumsum_(axis)]


@kernel("segment_reduce")
def _segments(
    data: Tensor, how: str, lengths: Tensor | None = None, offsets: Tensor | None = None, axis: int = 0, **_: Any
) -> Tensor:
    """Follows _segment_reduce_lengths_offsets_cuda_kernel in cuda/SegmentReduce.cu."""
    shape = list(data.shape)
    shape[axis] = lengths.shape[-1] if lengths is not None else cast(Tensor, offsets).shape[-1] - 1
    _data, result = data.contiguous(), empty(shape, data.dtype)
    _tables = _segment_tables(data, lengths, offsets, axis)
    if data.dim() == 1:
        scratch(1)
    return result


@kernel("_segment_reduce_backward")
def _segments_backward(
    gradient: Tensor,
    output: Tensor,
    data: Tensor,
    how: str,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    **_: Any,
) -> Tensor:
    """Follows _segment_reduce_lengths_offsets_backward_cuda_kernel in cuda/SegmentReduce.cu."""
    _dense, result = [each.contiguous() for each in (gradient, output, data)], empty(data.shape, data.dtype)
    _segment_tables(data, lengths, offsets, axis)
    return result


@kernel("any", "any.dim", "any.dims", "all", "all.dim", "all.dims")
def _truth(tensor: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Follows allany_impl in ReduceOps.cpp."""
    result = reduced(tensor, dim, keepdim, tensor.dtype if tensor.dtype == torch.uint8 else torch.bool)
    if not tensor.dim():
        tensor.bool()
    stage(tensor, _dims(tensor, dim), 1)
    return result


@kernel("max.dim", "min.dim")
def _extreme_and_place(tensor: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Follows minmax_out_impl in TensorCompare.cpp."""
    return reduced(tensor, dim, keepdim, tensor.dtype), _place(tensor, dim, keepdim)


@kernel("argmax", "argmin")
def _place(tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Follows argmax_argmin_impl in ReduceOps.cpp. A partial result is a value and an index, in 16 bytes."""
    result = reduced(tensor, dim, keepdim, torch.int64)
    read = tensor.reshape(-1) if dim is None else tensor
    stage(read, _dims(read, dim), 16)
    return result


@kernel("linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", "norm.Scalar", "norm.ScalarOpt_dtype")
def _norm(
    tensor: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """Follows linalg_vector_norm_out in LinearAlgebra.cpp."""
    if tensor.is_complex():
        return reduced(tensor, dim, keepdim, tensor.dtype.to_real())
    return _reduce(tensor, dim, keepdim, dtype or tensor.dtype)


@kernel("var.correction", "std.correction")
def _spread(tensor: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    """Follows std_var_out in ReduceOps.cpp. A partial result is the four numbers of Welford's method."""
    return _reduce(tensor, dim, keepdim, tensor.dtype, partials=4)


@kernel("var_mean.correction", "std_mean.correction")
def _spread_and_mean(
    tensor: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    """Follows std_var_mean_out in ReduceOps.cpp."""
    return reduced(tensor, dim, keepdim, tensor.dtype), _spread(tensor, dim, correction, keepdim)


@kernel("logsumexp")
def _logsumexp(tensor: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    """Follows logsumexp_out_impl in ReduceOps.cpp."""
    largest = tensor.amax(list(dim), True)
    largest.abs().eq(0)
    return _sum(
        tensor - largest, dim, keepdim, tensor.dtype if tensor.is_floating_point() else torch.get_default_dtype()
    )


@kernel("cumsum", "cumprod", "logcumsumexp")
def _scan(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Follows impl_func_cum_ops in ReduceOps.cpp and scan_dim in cuda/ScanUtils.cuh."""
    result = empty(tensor.shape, dtype or _summed(tensor.dtype))
    converted = tensor if tensor.dtype == result.dtype else empty_like(tensor, result.dtype)
    _dense = converted.contiguous()
    if tensor.dim():
        cub.scan(tensor.numel(), result.dtype.itemsize, tensor.numel() == tensor.shape[dim])
    return result


@kernel("cummax", "cummin")
def _running_extreme(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Follows cummax_helper_cuda in cuda/ScanKernels.cpp and scan_dim_with_indices in cuda/ScanUtils.cuh."""
    results = empty(tensor.shape, tensor.dtype), empty(tensor.shape, torch.int64)
    tensor.contiguous()
    return results


@kernel("_foreach_norm.Scalar")
def _norms(tensors: Sequence[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Follows foreach_tensor_norm_cuda in cuda/ForeachReduceOp.cu. A chunk is kChunkSize elements."""
    chunks = max(hint(ceil_div(tensor.numel(), 65536)) for tensor in tensors)
    _partials = scratch(4 * len(tensors) * chunks)
    return [empty((), dtype or tensor.dtype) for tensor in tensors]


def _fused_cast(operator: OpOverload) -> Any:
    """The rule of a softmax with a dtype.

    It writes fp32 from fp16, and from nothing else, without a cast. Follows softmax in SoftMax.cpp.
    """

    def rule(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        return (
            operator(tensor, dim, True) if (tensor.dtype, dtype) == (torch.float16, torch.float32) else NotImplemented
        )

    return rule


composite("softmax.int")(_fused_cast(aten._softmax.default))
composite("log_softmax.int")(_fused_cast(aten._log_softmax.default))


@kernel("_softmax", "_log_softmax")
def _softmax(tensor: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Follows host_softmax in cuda/SoftMax.cu."""
    result = empty(tensor.shape, torch.float32 if half_to_float else tensor.dtype)
    tensor.contiguous()
    return result


@kernel("_log_softmax_backward_data")
def _log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Follows host_softmax_backward in cuda/SoftMax.cu."""
    result = empty(gradient.shape, dtype)
    _gradient, _output = gradient.contiguous(), output.contiguous()
    return result


@kernel("_softmax_backward_data")
def _softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Follows softmax_backward_cuda_out in cuda/SoftMax.cu, which first multiplies gradient and output."""
    result = empty(gradient.shape, dtype)
    product = gradient * output
    _product, _output = product.contiguous(), output.contiguous()
    return result
