"""Sorting and selection."""

from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.rules import empty, empty_like, kernel, scratch
from oomcheck.meta.symbolic.sizes import Size, choose

_SORTED_IN_PLACE = 4096


def radix_scratch(count: Size, bytes_each: int, wanted: Any = True) -> Tensor:
    """CUB's radix sort keeps a second copy of its keys and values."""
    return scratch(choose(wanted, count * bytes_each, 0))


@kernel("sort", "sort.stable")
def _sort(tensor: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Tensor, Tensor]:
    results = empty_like(tensor), empty_like(tensor, torch.int64)
    if tensor.dim():
        long, count, size = tensor.shape[dim] > _SORTED_IN_PLACE, tensor.numel(), tensor.dtype.itemsize
        if tensor.stride(dim) != 1:
            _copies = [scratch(choose(long, count * each, 0)) for each in (size, size, 8)]
        _positions = scratch(choose(long, 8 * count, 0))
        radix_scratch(count, size + 8, long)
    return results


@kernel("topk")
def _topk(tensor: Tensor, k: Size, dim: int = -1, largest: bool = True, ordered: bool = True) -> tuple[Tensor, Tensor]:
    shape = list(tensor.shape)
    if shape:
        if k > shape[dim]:
            raise RuntimeError("selected index k out of range")
        shape[dim] = k
    values, indices = empty(shape, tensor.dtype), empty(shape, torch.int64)
    tensor.contiguous()
    if ordered:
        _copies = [
            scratch(choose(k > _SORTED_IN_PLACE, values.numel() * each, 0)) for each in (8, tensor.dtype.itemsize)
        ]
    return values, indices


@kernel("searchsorted.Tensor")
def _searchsorted(edges: Tensor, tensor: Tensor, out_int32: bool = False, **_: Any) -> Tensor:
    return _bucketize(tensor, edges, out_int32)


@kernel("bucketize.Tensor")
def _bucketize(tensor: Tensor, edges: Tensor, out_int32: bool = False, **_: Any) -> Tensor:
    result = empty(tensor.shape, torch.int32 if out_int32 else torch.int64)
    tensor.contiguous()
    return result


@kernel("histc")
def _histogram(tensor: Tensor, bins: int = 100, *_: Any) -> Tensor:
    return empty((bins,), tensor.dtype)
