"""Order statistics, searches and sets: what is found in a tensor by comparing its elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.kernels import cub
from oomcheck.cuda.kernels.reductions import reduced
from oomcheck.cuda.rules import aten, empty, empty_like, kernel, multiprocessors, scratch
from oomcheck.meta.symbolic.sizes import Size, ceil_div, choose, hint, smaller

_FUSED_MODE = 2048
"""The longest row that one block takes: twice MAX_BLOCK_SIZE in cuda/TensorModeKernel.cpp."""


def _value_and_place(tensor: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return reduced(tensor, dim, keepdim, tensor.dtype), reduced(tensor, dim, keepdim, torch.int64)


@kernel("median.dim", "nanmedian.dim")
def _median(tensor: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Follows median_with_indices_impl in cuda/Sorting.cpp."""
    return _value_and_place(tensor.contiguous(), dim, keepdim)


@kernel("kthvalue")
def _kth(tensor: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Follows kthvalue_out_cuda in cuda/Sorting.cpp."""
    return _value_and_place(tensor.contiguous(), dim, keepdim)


@kernel("median")
def _median_of_all(tensor: Tensor) -> Tensor:
    """Follows median_impl in cuda/Sorting.cpp."""
    ordered = tensor.flatten().sort().values
    return torch.where(ordered[-1].isnan(), ordered[-1], ordered[0])


@kernel("nanmedian")
def _median_of_numbers(tensor: Tensor) -> Tensor:
    """Follows median_impl in cuda/Sorting.cpp."""
    ordered = tensor.flatten().sort().values
    missing = ordered.isnan()
    count = missing.sum()
    after = 1 - count
    place = after / 2
    _place = place.long()
    del missing, count, after, place
    return empty((), tensor.dtype)


@kernel("mode")
def _mode(tensor: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Follows mode_kernel_impl in cuda/TensorModeKernel.cpp. A long row is sorted by Thrust, on a copy."""
    results = _value_and_place(tensor, dim, keepdim)
    if tensor.dim() and tensor.shape[dim] > 1:
        rows, length = tensor.transpose(dim, -1), tensor.shape[dim]
        long = length > _FUSED_MODE
        _copy = (
            scratch(choose(long, rows.numel() * rows.dtype.itemsize, 0)) if rows.is_contiguous() else rows.contiguous()
        )
        _positions = scratch(choose(long, 8 * length, 0))
        cub.radix_sort(length, rows.dtype.itemsize, 8, long)
    return results


@kernel("searchsorted.Tensor")
def _searchsorted(
    edges: Tensor, tensor: Tensor, out_int32: bool = False, sorter: Tensor | None = None, **_: Any
) -> Tensor:
    """Follows searchsorted_out_cuda in cuda/Bucketization.cu."""
    if sorter is not None:
        sorter.aminmax()
    result, common = empty(tensor.shape, torch.int32 if out_int32 else torch.int64), torch.result_type(edges, tensor)
    dense = [each.contiguous() for each in (tensor, edges, sorter) if each is not None]
    _promoted = [each.to(common) for each in dense[:2]]
    return result


@kernel("searchsorted.Scalar")
def _search_number(edges: Tensor, number: Any, **options: Any) -> Tensor:
    """Follows searchsorted_out_cuda in cuda/Bucketization.cu."""
    return _searchsorted(edges, empty((), edges.dtype), **options)


@kernel("bucketize.Tensor")
def _bucketize(tensor: Tensor, edges: Tensor, out_int32: bool = False, **_: Any) -> Tensor:
    """Follows bucketize_out_cuda in cuda/Bucketization.cu."""
    return _searchsorted(edges, tensor, out_int32)


@kernel("histc")
def _histogram(tensor: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """Follows _histc_cuda_template in cuda/SummaryOps.cu."""
    result = empty((bins,), tensor.dtype)
    if low == high and hint(tensor.numel()):
        tensor.aminmax()
    return result


@kernel("nonzero_static")
def _first_nonzeros(tensor: Tensor, size: Size, fill_value: int = -1) -> Tensor:
    """Follows nonzero_static_cuda_out_impl in cuda/Nonzero.cu: a count and an offset for each block.

    A block's 8192 elements, and one block for each multiprocessor at most, were read off the mock GPU.
    """
    result, dense = empty((tensor.dim(), size), torch.int64).t(), tensor.contiguous()
    if hint(size) and tensor.dim():
        blocks = smaller(ceil_div(dense.numel(), 8192), multiprocessors())
        _counts, _offsets = scratch(4 * blocks), scratch(8 * blocks)
    return result


def count_nonzeros(tensor: Tensor) -> list[Tensor]:
    """What `nonzero` holds while it makes its result. Follows nonzero_cuda_out_impl in cuda/Nonzero.cu."""
    held = [tensor.contiguous(), scratch(4)]
    cub.reduce(tensor.numel(), 4)
    return held


def unique_temporaries(tensor: Tensor, *, sort: bool, inverse: bool) -> Sequence[Tensor]:
    """What `unique` holds while it makes its results. Follows UniqueCub and compute_unique in cuda/UniqueCub.cu."""
    count, key = tensor.numel(), tensor.dtype.itemsize
    held = [tensor.contiguous(), *(scratch(count * each) for each in (key, 8 * inverse) if sort)]
    if sort:
        _positions = scratch(8 * count * inverse)
        cub.radix_sort(count, key, 8 * inverse)
    return [*held, scratch(8 * count * inverse), scratch(8), cub.scan(count, 8)]


@kernel("isin.Tensor_Tensor")
def _is_in(tensor: Tensor, members: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Follows isin_Tensor_Tensor_out and isin_sorting in TensorCompare.cpp, as if no value came twice."""
    result = empty(tensor.shape, torch.bool)
    # The bound on the few members that are compared one by one is 10 * numel ** 0.145.
    most = math.ceil(((hint(members.numel()) + 1) / 10) ** (1 / 0.145))
    if tensor.numel() >= min(most, 1 << 62) and members.numel() <= hint(members.numel()):
        (tensor.unsqueeze(-1) == members.flatten()).any(-1)
        return result
    held = [tensor.flatten(), members.flatten()]
    if not assume_unique:
        sorting = unique_temporaries(tensor, sort=True, inverse=True)
        held = [empty_like(held[0]), empty_like(held[1]), empty(tensor.shape, torch.int64)]
        del sorting
    joined = aten.cat.default(held[:2])
    _sorted, _flags = joined.sort(), [empty_like(joined, torch.bool) for _ in range(2)]
    if not assume_unique:
        empty_like(result)
    return result
