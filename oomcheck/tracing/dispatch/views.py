"""The layouts of views. PyTorch's own meta kernels for these cannot take symbolic sizes, or pin them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from oomcheck.meta.layouts import Layout, dense_strides, numel
from oomcheck.meta.symbolic.sizes import Size, ceil_div, hint

aten = torch.ops.aten
VIEWS: dict[Any, Callable[..., Layout | list[Layout]]] = {}
"""What gives a view's layout, by operator. Each takes the base's layout in place of the tensor."""


def _view(*operators: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        VIEWS.update(dict.fromkeys(operators, function))
        return function

    return register


def _with_dims(base: Layout, dims: Sequence[tuple[Size, Size]], skipped: Size = 0) -> Layout:
    return Layout(
        tuple(size for size, _ in dims), tuple(stride for _, stride in dims), base.offset + skipped, base.dtype
    )


def _dims(base: Layout) -> list[tuple[Size, Size]]:
    return list(zip(base.shape, base.strides, strict=True))


def _infer_size(shape: Sequence[Size], total: Size) -> tuple[Size, ...]:
    known = numel([size for size in shape if hint(size) != -1])
    full = tuple(total // known if hint(size) == -1 and hint(known) else size for size in shape)
    if numel(full) != total or any(hint(size) < 0 for size in full):
        raise RuntimeError(f"shape '{list(shape)}' is invalid for input of size {total}")
    return full


@_view(aten.view.default, aten._unsafe_view.default)
def view(base: Layout, size: Sequence[Size]) -> Layout:
    shape = _infer_size(size, numel(base.shape))
    runs: list[tuple[Size, Size]] = []
    for length, stride in reversed(_dims(base)):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * length, runs[-1][1]
        elif length != 1:
            runs.append((length, stride))
    if not runs or hint(numel(shape)) == 0:
        return base._replace(shape=shape, strides=dense_strides(shape))
    strides: list[Size] = []
    for length, stride in runs:
        covered = 1
        while len(strides) < len(shape) and (covered < length or shape[-1 - len(strides)] == 1):
            strides.append(covered * stride)
            covered = covered * shape[-len(strides)]
        if covered != length:
            raise RuntimeError("view size is not compatible with input tensor's size and stride; use .reshape(...)")
    return base._replace(shape=shape, strides=tuple(reversed(strides)))


@_view(aten.as_strided.default, aten.as_strided_.default, aten._reshape_alias.default)
def as_strided(base: Layout, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size = None) -> Layout:
    return Layout(tuple(size), tuple(stride), base.offset if storage_offset is None else storage_offset, base.dtype)


@_view(aten.expand.default)
def expand(base: Layout, size: Sequence[Size], implicit: bool = False) -> Layout:
    old = [(1, 0)] * (len(size) - len(base.shape)) + _dims(base)
    dims: list[tuple[Size, Size]] = []
    for index in reversed(range(len(size))):
        (length, stride), wanted = old[index], size[index]
        if index < len(size) - len(base.shape) and dims:
            stride = dims[-1][0] * dims[-1][1]
        if hint(wanted) == -1 or wanted == length:
            dims.append((length, stride))
        elif length == 1:
            dims.append((wanted, 0))
        else:
            raise RuntimeError(f"The expanded size of the tensor ({wanted}) must match the existing size ({length})")
    return _with_dims(base, dims[::-1])


@_view(aten.permute.default)
def permute(base: Layout, dims: Sequence[int]) -> Layout:
    if len(dims) != len(base.shape):
        raise RuntimeError(f"permute got {len(dims)} dimensions for a tensor that has {len(base.shape)}")
    return _with_dims(base, [(base.shape[dim], base.strides[dim]) for dim in dims])


@_view(aten.transpose.int, aten.transpose_.default, aten.t.default, aten.t_.default)
def transpose(base: Layout, dim0: int = 0, dim1: int = -1) -> Layout:
    dims = _dims(base)
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _with_dims(base, dims)


@_view(aten.unsqueeze.default, aten.unsqueeze_.default)
def unsqueeze(base: Layout, dim: int) -> Layout:
    dims = _dims(base)
    dim = range(len(dims) + 1)[dim]
    dims.insert(dim, (1, dims[dim][0] * dims[dim][1] if dim < len(dims) else 1))
    return _with_dims(base, dims)


@_view(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
@_view(aten.squeeze_.default, aten.squeeze_.dim, aten.squeeze_.dims)
def squeeze(base: Layout, dim: int | Sequence[int] | None = None) -> Layout:
    every = range(len(base.shape))
    chosen = every if dim is None or not every else [every[d] for d in ([dim] if isinstance(dim, int) else dim)]
    return _with_dims(base, [pair for d, pair in enumerate(_dims(base)) if d not in chosen or pair[0] != 1])


@_view(aten.select.int)
def select(base: Layout, dim: int, index: Size) -> Layout:
    dims = _dims(base)
    length, stride = dims.pop(dim)
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {length}")
    return _with_dims(base, dims, (index + length if index < 0 else index) * stride)


@_view(aten.slice.Tensor)
def slice_(base: Layout, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1) -> Layout:
    dims = _dims(base)
    length, stride = dims[dim]

    def clamp(index: Size, least: Size) -> Size:
        index = index + length if index < 0 else index
        return least if index < least else length if hint(index) >= 2**62 or index > length else index

    first = 0 if start is None else clamp(start, 0)
    last = length if end is None else clamp(end, first)
    dims[dim] = ceil_div(last - first, step), stride * step
    return _with_dims(base, dims, first * stride)


@_view(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(base: Layout, split_sizes: Sequence[Size], dim: int = 0) -> list[Layout]:
    if sum(split_sizes) != base.shape[dim]:
        raise RuntimeError(f"split_with_sizes expects split_sizes to sum exactly to {base.shape[dim]}")
    pieces, start, dims = [], 0, _dims(base)
    for length in split_sizes:
        dims[dim] = length, base.strides[dim]
        pieces.append(_with_dims(base, dims, start * base.strides[dim]))
        start = start + length
    return pieces


@_view(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(base: Layout, split_size: Size, dim: int = 0) -> list[Layout]:
    whole = max(int(ceil_div(base.shape[dim], split_size)), 1) - 1 if hint(split_size) else 0
    return split_with_sizes(base, [split_size] * whole + [base.shape[dim] - whole * split_size], dim)


@_view(aten.unbind.int)
def unbind(base: Layout, dim: int = 0) -> list[Layout]:
    return [select(base, dim, index) for index in range(base.shape[dim])]


@_view(aten.diagonal.default)
def diagonal(base: Layout, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Layout:
    dims = _dims(base)
    (rows, down), (columns, across) = dims[dim1], dims[dim2]
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    rest = [pair for d, pair in enumerate(dims) if d not in (dim1 % len(dims), dim2 % len(dims))]
    return _with_dims(base, [*rest, (length, down + across)], offset * across if offset >= 0 else -offset * down)


@_view(aten.unfold.default)
def unfold(base: Layout, dimension: int, size: int, step: int) -> Layout:
    if not base.shape:
        return _with_dims(base, [(size, 1)])
    dims = _dims(base)
    length, stride = dims[dimension]
    if size > length:
        raise RuntimeError(f"maximum size for tensor at dimension {dimension} is {length} but size is {size}")
    dims[dimension] = (length - size) // step + 1, stride * step
    return _with_dims(base, [*dims, (size, stride)])


@_view(aten.view.dtype)
def view_dtype(base: Layout, dtype: torch.dtype) -> Layout:
    old, new = base.dtype.itemsize, dtype.itemsize
    if old == new:
        return base._replace(dtype=dtype)
    strides = (*(stride * old // new for stride in base.strides[:-1]), 1)
    return Layout((*base.shape[:-1], base.shape[-1] * old // new), strides, base.offset * old // new, dtype)


@_view(aten.view_as_real.default)
def view_as_real(base: Layout) -> Layout:
    return Layout(
        (*base.shape, 2), (*(2 * stride for stride in base.strides), 1), 2 * base.offset, base.dtype.to_real()
    )


@_view(aten.view_as_complex.default)
def view_as_complex(base: Layout) -> Layout:
    strides = tuple(stride // 2 for stride in base.strides[:-1])
    return Layout(base.shape[:-1], strides, base.offset // 2, base.dtype.to_complex())
