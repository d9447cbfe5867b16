"""Embeddings, gathers and scatters."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from oomcheck.cuda.kernels import cub
from oomcheck.cuda.kernels.selection import count_nonzeros
from oomcheck.cuda.rules import accumulator, aten, composite, empty, empty_like, kernel, on_gpu, permuted, scratch
from oomcheck.meta.layouts import broadcast, broadcast_strides, iteration_order
from oomcheck.meta.symbolic.sizes import Size, choose, hint, smaller

Indices = Sequence[Tensor | None]
_UNSORTED_INDICES, _ROWS_A_THREAD = 3072, 10
"""The most indices that cuda/Embedding.cu does not sort, and NROWS_PER_THREAD in cuda/EmbeddingBackwardKernel.cu."""
_BAG_MAXIMUM = 2
"""The number of embedding_bag's mode `max`."""


@kernel("embedding")
def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """Follows embedding_symint in Embedding.cpp."""
    if indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            f"an embedding needs integer indices, but got {indices.dtype}; set the input's dtype to int64"
        )
    _flat = indices.reshape(-1)
    return empty((*indices.shape, weight.shape[1]), weight.dtype)


def _sum_by_row(gradient: Tensor, indices: Tensor, rows: Size, sorts: Size, copies: int = 2) -> Tensor:
    """An embedding's gradient.

    If `sorts` is 1, the indices are sorted into `copies` arrays, and each row's gradients summed in runs. Follows
    embedding_backward_cuda_kernel in cuda/EmbeddingBackwardKernel.cu.
    """
    count, width, size = indices.numel(), gradient.shape[-1], indices.dtype.itemsize
    _sorted = [scratch(sorts * count * size) for _ in range(copies)]
    positions = scratch(sorts * count * size)
    cub.radix_sort(count, size, size, sorts > 0)
    del positions
    result = empty((rows, width), gradient.dtype)
    segments = smaller(count, rows)
    partials = count // _ROWS_A_THREAD + segments
    _offsets = [scratch(sorts * each * size) for each in (count, 1, segments, segments, 1, partials)]
    _sums = scratch(sorts * partials * width * accumulator(gradient.dtype).itemsize)
    return result


@kernel("embedding_dense_backward")
def _embedding_backward(gradient: Tensor, indices: Tensor, rows: Size, padding: Size, by_frequency: bool) -> Tensor:
    """Follows embedding_dense_backward_cuda in cuda/Embedding.cu."""
    _indices, _gradient = indices.contiguous(), gradient.contiguous()
    return _sum_by_row(
        gradient, indices, rows, 1 if by_frequency else choose(indices.numel() > _UNSORTED_INDICES, 1, 0)
    )


@kernel("_embedding_bag", "_embedding_bag_forward_only")
def _bags(
    weight: Tensor, indices: Tensor, offsets: Tensor, by_frequency: bool = False, mode: int = 0, *rest: Any
) -> tuple[Tensor, ...]:
    """Follows _embedding_bag_cuda in cuda/EmbeddingBag.cu."""
    shape = offsets.shape[0] - bool(len(rest) > 2 and rest[2]), weight.shape[1]
    sizes, owners = empty_like(offsets), empty(indices.shape, indices.dtype)
    return empty(shape, weight.dtype), owners, sizes, empty(shape if mode == _BAG_MAXIMUM else (0,), indices.dtype)


@kernel("_embedding_bag_backward")
def _bags_backward(gradient: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    """Follows embedding_bag_backward_cuda_sum_avg and embedding_bag_backward_cuda_max in cuda/EmbeddingBag.cu."""
    rows, by_frequency, mode = rest[4:7]
    return _sum_by_row(gradient.contiguous(), indices, rows, int(mode != _BAG_MAXIMUM), 2 + by_frequency)


@kernel("index_select")
def _index_select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """Follows index_select_out_cuda_impl in cuda/Indexing.cu."""
    shape = list(tensor.shape)
    if shape:
        shape[dim] = index.numel()
    return empty(shape, tensor.dtype)


@kernel("gather")
def _gather(tensor: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    """Follows gather_out in TensorAdvancedIndexing.cpp."""
    return empty(index.shape, tensor.dtype)


@kernel("scatter.value", "scatter.value_reduce")
def _scatter_number(tensor: Tensor, *_: Any, **__: Any) -> Tensor:
    """Follows scatter_impl in TensorAdvancedIndexing.cpp."""
    return empty(tensor.shape, tensor.dtype)


def _scatter_in_order(result: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    """In deterministic mode, a scatter is an `index_put_` with an index for every dimension.

    Follows _scatter_via_index_put in TensorAdvancedIndexing.cpp, as the mock GPU shows it for torch 2.14.
    """
    if not torch.are_deterministic_algorithms_enabled() or not result.dim() or not hint(index.numel()):
        return
    indices = [
        index if each == dim % index.dim() else empty((size,), torch.int64).view(-1, *[1] * (index.dim() - each - 1))
        for each, size in enumerate(index.shape)
    ]
    _index_put_in_place(result, indices or [index], source.as_strided(index.shape, source.stride()), True)


@kernel("scatter.src", "scatter_add", "scatter.reduce")
def _scatter(tensor: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str = "add") -> Tensor:
    """Follows scatter_impl and scatter_add in TensorAdvancedIndexing.cpp."""
    result = empty(tensor.shape, tensor.dtype)
    if reduce == "add":
        _scatter_in_order(result, dim, index, source)
    return result


@kernel("scatter_reduce.two")
def _scatter_reduce(tensor: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **_: Any) -> Tensor:
    """Follows scatter_reduce_two in TensorAdvancedIndexing.cpp. A mean also scatters ones, to count."""
    result = _scatter(tensor, dim, index, source, "add" if reduce in ("sum", "mean") else reduce)
    if reduce == "mean":
        ones = empty_like(source)
        _scatter(result, dim, index, ones).eq(0)
    return result


@kernel("index_copy")
def _index_copy(tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Follows index_copy_out in TensorAdvancedIndexing.cpp."""
    result = empty(tensor.shape, tensor.dtype)
    if torch.are_deterministic_algorithms_enabled() and tensor.dim():
        _index_put_in_place(result, [*[None] * (dim % tensor.dim()), index], source)
    return result


@kernel("index_add")
def _index_add(tensor: Tensor, dim: int, index: Tensor, source: Tensor, **_: Any) -> Tensor:
    """Follows index_add_cuda_impl in cuda/Indexing.cu."""
    result = empty(tensor.shape, tensor.dtype)
    if torch.are_deterministic_algorithms_enabled() and tensor.dim():
        _index_put_in_place(result, [*[None] * (dim % tensor.dim()), index.long()], source * 1, True)
    return result


@kernel("index_reduce")
def _index_reduce(tensor: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **_: Any) -> Tensor:
    """Follows index_reduce_cuda_out in cuda/Indexing.cu. A mean also adds up ones, to count."""
    result = empty(tensor.shape, tensor.dtype)
    if reduce == "mean":
        _index_add(result, dim, index, empty_like(source)).eq(0)
    return result


@kernel("masked_scatter")
def _masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Follows masked_scatter in TensorAdvancedIndexing.cpp."""
    return _masked_scatter_in_place(empty(broadcast([tensor.shape, mask.shape]), tensor.dtype), mask, source)


@kernel("masked_scatter_")
def _masked_scatter_in_place(tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Follows masked_scatter__cuda in cuda/IndexKernel.cpp and launch_masked_scatter_kernel in cuda/IndexKernel.cu."""
    _mask, _positions = mask.expand(tensor.shape).contiguous(), empty(tensor.shape, torch.int64)
    cub.scan(tensor.numel(), 8)
    source.contiguous()
    return tensor


@kernel("masked_scatter_backward")
def _masked_scatter_backward(gradient: Tensor, mask: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Follows masked_scatter_backward_symint in TensorAdvancedIndexing.cpp, for a mask that takes the whole source.

    One that takes less pads its result with zeros, which needs less than the positions that it saves.
    """
    count = math.prod(sizes)
    taken, counting = smaller(count, gradient.numel()), count_nonzeros(mask.expand(gradient.shape))
    _positions = empty((max(gradient.dim(), 1), taken), torch.int64)
    cub.scan(gradient.numel(), 4)
    del counting
    return empty(sizes, gradient.dtype)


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


def _as_kernel_indices(indices: Indices) -> list[Tensor]:
    """Indices on the card, in 64 bits, and if their strides differ once broadcast, each made dense at that size.

    Follows make_info in TensorAdvancedIndexingUtils.h and AdvancedIndex in TensorAdvancedIndexing.cpp.
    """
    given = [index for index in indices if index is not None]
    shape = broadcast([index.shape for index in given])
    given = [index.expand(shape) for index in given]
    given = [
        index if on_gpu(index) and index.dtype == torch.int64 else empty_like(index, torch.int64) for index in given
    ]
    strides = {
        tuple(hint(step) for size, step in zip(shape, index.stride(), strict=True) if hint(size) != 1)
        for index in given
    }
    return given if len(strides) == 1 else [index.contiguous() for index in given]


@kernel("index.Tensor", "_unsafe_index.Tensor")
def _index(tensor: Tensor, indices: Indices) -> Tensor:
    """Follows index_out and build_index_op in TensorAdvancedIndexing.cpp."""
    shape, strides = _selection(tensor, indices)
    _held = _as_kernel_indices(indices)
    return permuted(shape, tensor.dtype, iteration_order(shape, strides))


@kernel("index_put", "_unsafe_index_put")
def _index_put(tensor: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    """Follows index_put in TensorAdvancedIndexing.cpp."""
    return aten.index_put_.default(empty_like(tensor), indices, values, accumulate)


def _flat_index(given: Sequence[Tensor]) -> Tensor:
    """One index into the flattened tensor. Follows computeLinearIndex in cuda/Indexing.cu."""
    widened = [index.long() for index in given]
    shape, flat = broadcast([index.shape for index in given]), None
    for index in widened:
        term = index.expand(shape).remainder(1) * 1
        flat = term if flat is None else flat
        del term
    return cast(Tensor, flat)


@kernel("index_put_", "_index_put_impl_")
def _index_put_in_place(tensor: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, *_: Any) -> Tensor:
    """Accumulating, or in deterministic mode, it sorts the indices so that equal ones meet.

    Follows _index_put_impl_ in TensorAdvancedIndexing.cpp and index_put_with_sort_kernel in cuda/Indexing.cu.
    """
    fills = len(indices) == 1 and indices[0] is not None and indices[0].dtype in (torch.bool, torch.uint8)
    if fills or not hint(math.prod(broadcast([index.shape for index in indices if index is not None]))):
        return tensor
    if not accumulate and not torch.are_deterministic_algorithms_enabled():
        _as_kernel_indices(indices)
        return tensor
    used = [dim for dim, index in enumerate(indices) if index is not None]
    dense, flat = tensor.contiguous(), _flat_index([index for index in indices if index is not None])
    shape, adjacent = _selection(tensor, indices)[0], used[-1] - used[0] == len(used) - 1
    _values = (values.expand(shape) if hint(values.numel()) < hint(math.prod(shape)) else values).contiguous()
    _to_front = dense if adjacent else dense.movedim(used, list(range(len(used)))).contiguous()
    flat = flat.reshape(-1)
    _sorted, _order, _positions = (empty_like(flat) for _ in range(3))
    rows = math.prod(tensor.shape[dim] for dim in (range(used[-1] + 1) if adjacent else used))
    cub.radix_sort(flat.numel(), 8, 8, largest=rows - 1)
    return tensor


@composite("tensor_split.tensor_indices_or_sections")
def _split_at(tensor: Tensor, places: Tensor, dim: int = 0) -> list[Tensor]:
    """Reads the places, which the C++ would take from memory. Follows tensor_split in TensorShape.cpp."""
    return list(tensor.tensor_split(places.tolist(), dim))


@composite("one_hot")
def _one_hot(tensor: Tensor, classes: Size = -1) -> Tensor:
    """The path of a real tensor, and not that of a meta one. Follows one_hot in Onehot.cpp."""
    if hint(classes) == -1:
        classes = tensor.max().item() + 1
    return tensor.new_zeros((*tensor.shape, classes)).scatter_(-1, tensor.unsqueeze(-1), 1)
