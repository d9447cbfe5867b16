"""Sorting, and the largest few elements of each row."""

import torch
from torch import Tensor

from oomcheck.cuda.kernels import cub
from oomcheck.cuda.rules import empty, empty_like, kernel, multiprocessors, scratch
from oomcheck.meta.layouts import is_dense
from oomcheck.meta.symbolic.sizes import Condition, Size, ceil_div, choose, larger, smaller

_SORTED_IN_PLACE = 4096
"""The longest row that one block sorts. From should_use_small_sort in cuda/Sort.h."""
_LONG_ROW, _MANY_ROWS = 1_000_000, 128
"""Where launch_stable_sort_kernel, in cuda/SortStable.cu, changes its method."""
_SPLIT_ROWS = ((0, 20000), (20, 10000), (40, 8000), (80, 5000), (199, 3000), (799, 800), (4000, 400))
"""With more rows than the first number, topk splits those of the second's length among blocks. From
should_use_multiblock in cuda/TensorTopK.cu."""
_THREADS, _DIGITS, _BLOCKS_A_MULTIPROCESSOR = 256, 256, 6
"""BLOCK_THREADS and RADIX_DIGITS in cuda/TensorTopK.cu, and how many blocks at 40 registers a thread fit in 65,536."""


def _sort_rows(tensor: Tensor, dim: int, wanted: Condition) -> None:
    """The temporaries for rows too long for one block. Follows launch_stable_sort_kernel in cuda/SortStable.cu."""
    length, count, key = tensor.shape[dim], tensor.numel(), tensor.dtype.itemsize
    rows = count // length
    one_by_one = wanted & ((rows == 1) | (length >= _LONG_ROW))
    as_one = wanted & (rows > 1) & (rows < _MANY_ROWS) & (length < _LONG_ROW)
    by_segment = wanted & (rows >= _MANY_ROWS) & (length < _LONG_ROW)
    if tensor.stride(dim) != 1:
        _copies = [scratch(choose(wanted, count * each, 0)) for each in (key, key, 8)]
    elif not is_dense(tensor):
        _copies = [scratch(choose(wanted, count * key, 0))]
    _positions = scratch(choose(wanted, 8 * choose(one_by_one, length, count), 0))
    cub.radix_sort(length, key, 8, one_by_one)
    cub.segmented_sort(count, key, 8, by_segment)
    _sorted_positions, keys = (scratch(choose(as_one, count * each, 0)) for each in (8, key))
    cub.radix_sort(count, key, 8, as_one)
    del keys
    cub.radix_sort(count, 8, 0, as_one, largest=_MANY_ROWS)


@kernel("sort", "sort.stable")
def _sort(tensor: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    """Follows sort_cuda_kernel in cuda/Sort.cpp."""
    results = empty_like(tensor), empty_like(tensor, torch.int64)
    if tensor.dim() and tensor.numel():
        length = tensor.shape[dim]
        scratch(choose((length > 1) & (length <= _SORTED_IN_PLACE), 8 * length, 0))
        _sort_rows(tensor, dim, length > _SORTED_IN_PLACE)
    return results


def _select_in_blocks(rows: Size, length: Size, width: int) -> None:
    """The counters with which several blocks search one row. Follows mbtopk::launch in cuda/TensorTopK.cu."""
    shortest: Size = 0
    for more_than, least in _SPLIT_ROWS:
        shortest = choose(rows > more_than, least, shortest)
    split = length >= shortest
    items = larger(4, smaller(ceil_div(rows * length, multiprocessors() * _BLOCKS_A_MULTIPROCESSOR * _THREADS), 64))
    blocks, prefixes = rows * ceil_div(length, items * _THREADS), 2 * rows * max(width, 4)
    sizes = rows * width, 8 * rows, prefixes, 2 * blocks * _DIGITS, 4 * rows * _DIGITS, 4 * blocks, 4 * blocks
    _counters = [scratch(choose(split, size, 0)) for size in sizes]
    for _ in range(2):
        cub.scan(blocks // 4, 8, split)


@kernel("topk")
def _topk(tensor: Tensor, k: Size, dim: int = -1, largest: bool = True, ordered: bool = True) -> tuple[Tensor, Tensor]:
    """Follows topk_out_cuda in cuda/TensorTopK.cpp."""
    shape = list(tensor.shape)
    if shape:
        if k > shape[dim]:
            raise RuntimeError("selected index k out of range")
        shape[dim] = k
    values, indices = empty(shape, tensor.dtype), empty(shape, torch.int64)
    if not shape or not values.numel():
        return values, indices
    dense = tensor.contiguous()
    _select_in_blocks(dense.numel() // dense.shape[dim], dense.shape[dim], dense.dtype.itemsize)
    del dense
    long = ordered and k > _SORTED_IN_PLACE
    if long is not False:
        _sorted = [scratch(choose(long, values.numel() * each, 0)) for each in (8, tensor.dtype.itemsize)]
        _sort_rows(values, dim, long)
        scratch(choose(long, 8 * values.numel(), 0))
    return values, indices
