"""Measures what a size may follow in a batch's values: the lengths that it names, and how far its padding leaves it.

A batch of one fixed shape is often cut down by the script, as in `x[:, : mask.sum(1).max()]`. No measure is negative.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any

import numpy as np
from torch import Tensor

from oomcheck.meta.values.recipes import as_numbers

_IGNORED_LABEL = -100
"""The default `ignore_index` of PyTorch's losses."""
_MOST_AXES, _MOST_FLOATS = 3, 2**18
"""An array with more holds pictures or sound."""
_FEW_COLUMNS = 4
"""A row of so few integers is a record, such as a height and a width, and no sequence."""
_PLACE_IN_A_LIST = re.compile(r"(?<=.)\.\d+")


def measures_of(fields: Iterable[tuple[str, Any]]) -> tuple[float, ...]:
    """Takes arrays, lists of numbers and integers by their paths. Of those in one list, the largest count."""
    found: dict[str, list[float]] = {}
    for path, value in fields:
        own, name = (max(0, each) for each in _measures(value)), _PLACE_IN_A_LIST.sub("", path)
        found[name] = list(map(max, zip_longest(own, found.get(name, ()), fillvalue=0)))
    return tuple(chain.from_iterable(found.values()))


def holds_a_padded_mask(value: Any) -> bool:
    """Whether it is a matrix of integers that are all 0 or 1, with some of each."""
    values = _readable(value) if isinstance(value, Tensor) and value.ndim == 2 else None
    return values is not None and values.dtype.kind in "bi" and bool(values.min() == 0 and values.max() == 1)


def _readable(value: Any) -> np.ndarray | None:
    """NumPy is several times as quick as PyTorch on such small arrays."""
    values = as_numbers(value) if value.ndim <= _MOST_AXES else None
    if values is None or not values.size or (values.dtype.kind in "fu" and values.size > _MOST_FLOATS):
        return None
    return values


def _measures(value: Any) -> Iterator[float]:
    if isinstance(value, list | tuple):
        numbers = [each for each in value if isinstance(each, int | float)]
        yield from (len(value), max(numbers), sum(numbers))
    elif isinstance(value, int | np.integer):
        yield int(value)
    elif (values := _readable(value)) is None:
        return
    elif values.ndim < 2 or values.shape[1:] == (1,):
        yield from (values.max().item(), values.sum().item())
    else:
        yield from _extents(values, -1)
        yield from _extents(values, 0)
        yield from _counts(values)


def _extents(values: np.ndarray, corner: int) -> Iterator[int]:
    """How far each axis is filled, if the value in the first or the last corner pads it from there."""
    filled = values != values.flat[corner]
    for axis, size in enumerate(values.shape):
        used = filled.any(tuple(other for other in range(values.ndim) if other != axis))
        yield size - int((used[::-1] if corner else used).argmax()) if used.any() else 0


def _counts(values: np.ndarray) -> Iterator[int]:
    """The most in one row and the total of what may be no padding. A mask may mark the padding or the rest."""
    marked = [(values != 0) & (values != _IGNORED_LABEL)] if values.dtype.kind in "if" else [values != 0, values == 0]
    for rows in (each.sum(-1) for each in marked):
        yield from (int(rows.max()), int(rows.sum()))
    if values.dtype.kind == "i":
        yield int(np.count_nonzero(values[..., 1:] != values[..., :-1]))  # the tokens, whichever pads them
    if values.dtype.kind == "i" and values.ndim == 2 and values.shape[1] <= _FEW_COLUMNS:
        yield from (*values.max(0).tolist(), int(np.ptp(values, 1).max()))
