"""Embeddings, gathers and scatters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.rules import accumulator, aten, composite, empty, empty_like, kernel, permuted, scratch
from oomcheck.cuda.sorting import radix_scratch
from oomcheck.meta.layouts import broadcast, broadcast_strides, iteration_order
from oomcheck.meta.symbolic.sizes import Size, choose, hint, smaller

Indices = Sequence[Tensor | None]
_UNSORTED_INDICES, _ROWS_A_THREAD = 3072, 10
_BAG_MAXIMUM = 2


@kernel("embedding")
def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    if indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            f"an embedding needs integer indices, but got {indices.dtype}; set the input's dtype to int64"
        )
    _flat = indices.reshape(-1)
    return empty((*indices.shape, weight.shape[1]), weight.dtype)


def _sum_by_row(gradient: Tensor, indices: Tensor, rows: Size, sorts: Size, copies: int = 2) -> Tensor:
    """Sorts the indices, and sums the gradients of each row in runs of ten."""
    count, width, size = indices.numel(), gradient.shape[-1], indices.dtype.itemsize
    _sorted = [scratch(sorts * count * size) for _ in range(copies)]
    positions = scratch(sorts * count * size)
    radix_scratch(sorts * count, 2 * size)
    del positions
    result = empty((rows, width), gradient.dtype)
    segments = smaller(count, rows)
    partials = count // _ROWS_A_THREAD + segments
    _offsets = [scratch(sorts * each * size) for each in (count, 1, segments, segments, 1, partials)]
    _sums = scratch(sorts * partials * width * accumulator(gradient.dtype).itemsize)
    return result


@kernel("embedding_dense_backward")
def _embedding_backward(gradient: Tensor, indices: Tensor, rows: Size, padding: Size, by_frequency: bool) -> Tensor:
    _indices, _gradient = indices.contiguous(), gradient.contiguous()
    return _sum_by_row(
        gradient, indices, rows, 1 if by_frequency else choose(indices.numel() > _UNSORTED_INDICES, 1, 0)
    )


@kernel("_embedding_bag", "_embedding_bag_forward_only")
def _bags(
    weight: Tensor, indices: Tensor, offsets: Tensor, by_frequency: bool = False, mode: int = 0, *rest: Any
) -> Any:
    shape = offsets.shape[0] - bool(len(rest) > 2 and rest[2]), weight.shape[1]
    sizes, owners = empty_like(offsets), empty(indices.shape, indices.dtype)
    return empty(shape, weight.dtype), owners, sizes, empty(shape if mode == _BAG_MAXIMUM else (0,), indices.dtype)


@kernel("_embedding_bag_backward")
def _bags_backward(gradient: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    rows, by_frequency, mode = rest[4:7]
    return _sum_by_row(gradient.contiguous(), indices, rows, int(mode != _BAG_MAXIMUM), 2 + by_frequency)


@kernel("index_select")
def _index_select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    shape = list(tensor.shape)
    if shape:
        shape[dim] = index.numel()
    return empty(shape, tensor.dtype)


@kernel("gather")
def _gather(tensor: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    return empty(index.shape, tensor.dtype)


@kernel("scatter.src", "scatter.value", "scatter_add", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
@kernel("index_add", "index_copy", "index_reduce")
def _scatter(tensor: Tensor, *_: Any, **__: Any) -> Tensor:
    return empty(tensor.shape, tensor.dtype)


@kernel("masked_scatter")
def _masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return _masked_scatter_in_place(empty(broadcast([tensor.shape, mask.shape]), tensor.dtype), mask, source)


@kernel("masked_scatter_")
def _masked_scatter_in_place(tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    _mask, _positions = mask.expand(tensor.shape).contiguous(), empty(tensor.shape, torch.int64)
    source.contiguous()
    return tensor


def _selection(tensor: Tensor, indices: Indices) -> tuple[list[Size], list[list[Size]]]:
    """The shape that indices select, and the strides with which the tensor and each index are read."""
    if len(indices) > tensor.dim():
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    used = [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if any(index.is_floating_point() for index in given):
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    picked = broadcast([index.shape for index in given])
    rest = [dim for dim in range(tensor.dim()) if dim not in used]
    before = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    shape, strides = [tensor.shape[dim] for dim in rest], [tensor.stride(dim) for dim in rest]
    shape[before:before], strides[before:before] = picked, [0] * len(picked)
    after = len(rest) - before
    return shape, [strides, *([0] * before + broadcast_strides(index, picked) + [0] * after for index in given)]


@kernel("index.Tensor", "_unsafe_index.Tensor")
def _index(tensor: Tensor, indices: Indices) -> Tensor:
    shape, strides = _selection(tensor, indices)
    return permuted(shape, tensor.dtype, iteration_order(shape, strides))


@kernel("index_put", "_unsafe_index_put")
def _index_put(tensor: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    return aten.index_put_.default(empty_like(tensor), indices, values, accumulate)


@kernel("index_put_", "_index_put_impl_")
def _index_put_in_place(tensor: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, *_: Any) -> Tensor:
    """Accumulation sorts the flattened indices, so that equal ones meet."""
    if not accumulate and not torch.are_deterministic_algorithms_enabled():
        return tensor
    given = [index for index in indices if index is not None]
    count = math.prod(broadcast([index.shape for index in given]))
    dense, _flat = tensor.contiguous(), empty((count,), torch.int64)
    shape = _selection(tensor, indices)[0]
    _values = (values.expand(shape) if hint(values.numel()) < hint(math.prod(shape)) else values).contiguous()
    _sorted, _order, _positions = (empty((count,), torch.int64) for _ in range(3))
    radix_scratch(count, 16)
    del dense
    return tensor


@composite("tensor_split.tensor_indices_or_sections")
def _split_at(tensor: Tensor, places: Tensor, dim: int = 0) -> list[Tensor]:
    return list(tensor.tensor_split(places.tolist(), dim))


@composite("one_hot")
def _one_hot(tensor: Tensor, classes: Size = -1) -> Tensor:
    if hint(classes) == -1:
        classes = tensor.max().item() + 1
    return tensor.new_zeros((*tensor.shape, classes)).scatter_(-1, tensor.unsqueeze(-1), 1)
