"""Shapes and strides of results: the layout arithmetic that PyTorch does in C++, on symbolic sizes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oomcheck.meta.symbolic.sizes import Size, hint, simplest


class Layout(NamedTuple):
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        shape, strides = tuple(map(simplest, tensor.shape)), tuple(map(simplest, tensor.stride()))
        return cls(shape, strides, simplest(tensor.storage_offset()), tensor.dtype)

    @property
    def nbytes(self) -> Size:
        """The size of a storage that holds exactly this tensor."""
        if any(hint(size) == 0 for size in self.shape):
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize


def numel(shape: Sequence[Size]) -> Size:
    return math.prod(shape)


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Strides without gaps. `order` lists the dimensions from the fastest to the slowest."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape))) if order is None else order:
        strides[dim] = step
        step = step * (shape[dim] if hint(shape[dim]) else 1)
    return tuple(strides)


def format_order(rank: int, memory_format: torch.memory_format | None) -> Sequence[int]:
    """The dimensions from the fastest to the slowest in a memory format."""
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return (1, *range(rank - 1, 1, -1), 0)
    return range(rank - 1, -1, -1)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in any order."""
    expected = 1
    for size, stride in sorted(zip(tensor.shape, tensor.stride(), strict=True), key=lambda pair: hint(pair[1])):
        if size != 1 and stride != expected:
            return False
        expected = expected * size
    return True


def suggested_format(tensor: Tensor) -> torch.memory_format:
    """Channels-last if the strides rise in that order, with ambiguous cases taken as contiguous."""
    if tensor.dim() not in (4, 5):
        return torch.contiguous_format
    last = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    shape, strides = tensor.shape, tensor.stride()
    least = strides[1]
    if hint(least) == 0:
        return torch.contiguous_format
    for dim in format_order(tensor.dim(), last):
        if hint(shape[dim]) == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
            return torch.contiguous_format
        least = strides[dim] * shape[dim]
    return last


def broadcast(shapes: Sequence[Sequence[Size]]) -> list[Size]:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            known = result[dim]
            if isinstance(known, int) and known == 1:
                result[dim] = size
            elif not size == known and not size == 1:  # noqa: SIM201 (equality first leaves the weaker guard)
                if known != 1:
                    raise RuntimeError(
                        f"The size of tensor a ({known}) must match the size of tensor b ({size}) "
                        f"at non-singleton dimension {dim}"
                    )
                result[dim] = size
    return result


def broadcast_strides(tensor: Tensor, shape: Sequence[Size]) -> list[Size]:
    missing = len(shape) - tensor.dim()
    own = zip(tensor.shape, tensor.stride(), shape[missing:], strict=True)
    return [0] * missing + [stride if size == wanted else 0 for size, stride, wanted in own]


def iteration_order(shape: Sequence[Size], operands: Sequence[Sequence[Size]]) -> list[int]:
    """The dimensions from the fastest to the slowest, as TensorIterator sorts them by its operands' strides."""

    def compare(a: int, b: int) -> int:
        for strides in operands:
            if hint(strides[a]) == 0 or hint(strides[b]) == 0:
                continue
            if strides[a] != strides[b]:
                return -1 if strides[a] < strides[b] else 1
            if shape[a] > shape[b]:
                return 1
        return 0

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            comparison = compare(order[other], order[moving])
            if comparison < 0:
                break
            if comparison > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return order


def elementwise(operands: Sequence[Tensor], dtype: torch.dtype) -> Layout:
    """The result of an element-wise operator: broadcast, and laid out like its first operands."""
    shape = broadcast([operand.shape for operand in operands])
    sized = [operand for operand in operands if operand.dim()]
    # Shapes that are equal only by coincidence give the same order either way, so no guard is needed.
    alike = len(sized) == len(operands) and len({tuple(map(hint, operand.shape)) for operand in sized}) == 1
    if alike and all(operand.is_contiguous() for operand in sized):
        order = None
    elif alike and all(operand.is_contiguous(memory_format=torch.channels_last) for operand in sized):
        order = format_order(4, torch.channels_last)
    else:
        order = iteration_order(shape, [broadcast_strides(operand, shape) for operand in sized])
    return Layout(tuple(shape), dense_strides(shape, order), 0, dtype)


def like(tensor: Tensor, dtype: torch.dtype | None, memory_format: torch.memory_format | None) -> Layout:
    """The result of `empty_like`, `clone` and `to`."""
    shape = tuple(tensor.shape)
    if memory_format not in (None, torch.preserve_format):
        strides = dense_strides(shape, format_order(len(shape), memory_format))
    elif is_dense(tensor):
        strides = tensor.stride()
    else:
        strides = dense_strides(shape, iteration_order(shape, [tensor.stride()]))
    return Layout(shape, strides, 0, dtype or tensor.dtype)
