"""Follows the most entries of a mask that can be set, so that `nonzero` gets the bound that the code enforces.

A sampler makes zeros, sets some by index, and joins a few such masks. The bound belongs to a storage, and lasts for
the step that made it, since the steps that are not traced may set more.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oomcheck.meta.state import current
from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.meta.symbolic.sizes import Size, hint, smaller


def most_set(tensor: Any) -> Size | None:
    """The most entries of a tensor that can be set, or None if that is unknown, as for a view that repeats entries."""
    known = storage_of(tensor).most_set if isinstance(tensor, Tensor) and is_meta(tensor) else None
    if known is None or known[0] != len(current().recorder.programs):
        return None
    repeats = any(
        hint(stride) == 0 and hint(size) > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return None if repeats else known[1]


def bound_of(tensor: Tensor) -> Size:
    """The most entries of a tensor that can be other than zero: all of them, unless a lower bound is known."""
    most = most_set(tensor)
    return tensor.numel() if most is None else smaller(most, tensor.numel())


def _unbroadcast(result: Tensor, operands: Sequence[Any]) -> list[Size | None]:
    """The bound of each operand, or None for one that is broadcast to the result."""
    same = (isinstance(each, Tensor) and hint(each.numel()) == hint(result.numel()) for each in operands)
    return [most_set(each) if is_same else None for each, is_same in zip(operands, same, strict=True)]


def _sum(bounds: Sequence[Size | None]) -> Size | None:
    return None if any(each is None for each in bounds) else sum(each for each in bounds if each is not None)


def _either(result: Tensor, *operands: Any, **_: Any) -> Size | None:
    return _sum(_unbroadcast(result, operands[:2]))


def _both(result: Tensor, *operands: Any) -> Size | None:
    return min((each for each in _unbroadcast(result, operands) if each is not None), key=hint, default=None)


def _copied(result: Tensor, tensor: Tensor, *_: Any, **__: Any) -> Size | None:
    return most_set(tensor)


def _joined(result: Tensor, tensors: Sequence[Tensor], *_: Any) -> Size | None:
    return _sum([most_set(each) for each in tensors])


def _test(holds_at_zero: Callable[[float], bool]) -> Callable[..., Size | None]:
    """Makes the rule of a comparison with a number, which keeps the bound if it is false for zeros."""

    def rule(result: Tensor, tensor: Tensor, other: Any) -> Size | None:
        return most_set(tensor) if type(other) in (int, float, bool) and not holds_at_zero(other) else None

    return rule


def _put(result: Tensor, tensor: Tensor, indices: Sequence[Tensor | None], *_: Any) -> Size | None:
    given = [index for index in indices if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        return _sum(_unbroadcast(result, [tensor, *given])) if len(indices) == 1 else None
    whole = [size for axis, size in enumerate(tensor.shape) if axis >= len(indices) or indices[axis] is None]
    return _sum([most_set(tensor), math.prod([*torch.broadcast_shapes(*(each.shape for each in given)), *whole])])


def _scattered(result: Tensor, tensor: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Size | None:
    return _sum([most_set(tensor), index.numel()])


def _filled(result: Tensor, tensor: Tensor, dim: int, index: Tensor, value: Any) -> Size | None:
    others = [size for axis, size in enumerate(tensor.shape) if axis != dim % max(tensor.dim(), 1)]
    return _sum([most_set(tensor), math.prod([index.numel(), *others])])


RULES: dict[str, Callable[..., Size | None]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), lambda *_, **__: 0),
    **dict.fromkeys(("bitwise_or", "bitwise_or_", "logical_or", "logical_or_"), _either),
    **dict.fromkeys(("bitwise_and", "logical_and"), _both),
    **dict.fromkeys(("_to_copy", "clone"), _copied),
    **dict.fromkeys(("cat", "stack"), _joined),
    **dict.fromkeys(("index_put", "index_put_", "_index_put_impl_"), _put),
    **dict.fromkeys(("scatter", "scatter_"), _scattered),
    **dict.fromkeys(("index_fill", "index_fill_"), _filled),
    "ne": _test(lambda other: other != 0),
    "eq": _test(lambda other: other == 0),
    "gt": _test(lambda other: other < 0),
    "ge": _test(lambda other: other <= 0),
}
"""What gives the bound of a result, by operator. Each is called with the result and then the arguments."""


def after(rule: Callable[..., Size | None], result: Any, args: Any, kwargs: Any) -> tuple[int, Size] | None:
    """`Storage.most_set` for an operator's result."""
    if not (isinstance(result, Tensor) and is_meta(result)) or "out" in kwargs:
        return None
    most = rule(result, *args, **kwargs)
    return None if most is None else (len(current().recorder.programs), most)
