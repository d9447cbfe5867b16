"""The one number that a jump follows of each kind of value, and how a value is given another."""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import SymInt, Tensor
from torch._C import TensorBase

from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.marking import UnknownArray
from oomcheck.meta.values.recipes import Recipe, really
from oomcheck.tracing.variables import iterators

_LONGEST = 2**21
"""No container is lengthened further. What it would have held on the card is counted all the same."""
_MOST_FIELDS = 16
_LARGEST_COPY = 1 << 26
_OF_CELLS = (torch.int64, torch.int32, torch.float32)


def plain(value: Any) -> float | None:
    """A value as a plain number, or None if it is a flag, unknown or no number. A symbolic size gives its hint."""
    kind = type(value)
    if kind is int or kind is float:
        return value  # type: ignore[no-any-return]
    return value.item() if isinstance(value, np.integer | np.floating) else hint(value) if kind is SymInt else None


def _is_cell(value: Any) -> bool:
    """Whether a value is an array of one integer or a real tensor of one number, as trainers keep their step in."""
    if type(value) is np.ndarray:
        return value.size == 1 and value.dtype.kind == "i"
    return type(value) is Tensor and not is_meta(value) and value.dtype in _OF_CELLS and value.numel() == 1


def number_in(value: Any) -> float | None:
    """A plain number, or that of a cell."""
    if not _is_cell(value):
        return plain(value)
    with really():
        number = TensorBase.item(value) if isinstance(value, Tensor) else value.item()
    return int(number) if float(number).is_integer() else number


def _recipe_of_number(value: Any) -> Recipe | None:
    """The recipe of a meta tensor that holds one known number, as a count of the steps does. Otherwise None."""
    return storage_of(value).value if type(value) is Tensor and is_meta(value) and hint(value.numel()) == 1 else None


def is_array(value: Any) -> bool:
    """Whether a value is a real array or tensor with rows, as opposed to a cell or a tensor on the card."""
    is_real = type(value) is Tensor and not is_meta(value) and value.layout is torch.strided
    return (is_real or type(value) in (np.ndarray, UnknownArray)) and value.ndim > 0 and not _is_cell(value)


def _items(container: Any) -> Any:
    return dict.values(container) if isinstance(container, dict) else container


def last_results(value: Any) -> list[Any]:
    """The arrays and tensors in a container's last item, or none if the value is no container.

    Except in a tuple, that item may be a record that holds them.
    """
    if not (isinstance(value, dict) or type(value) in (list, deque, tuple)):
        return []
    last = next(reversed(_items(value)), None)
    is_record = type(value) is not tuple and type(last) in (dict, tuple)
    parts = itertools.islice(_items(last), _MOST_FIELDS) if is_record else [last]
    return [part for part in parts if isinstance(part, Tensor | np.ndarray)]


def bytes_of_last_results(value: Any) -> int:
    return sum(math.prod(map(hint, each.shape)) * each.itemsize for each in last_results(value))


def _may_gather(value: Any) -> bool:
    """Whether a value is an array, or a dict or a tuple of results, which the script may add more to."""
    return bool(last_results(value)) if isinstance(value, dict) or type(value) is tuple else is_array(value)


def _has_free_slots(value: Any) -> bool:
    """Whether a value is a list that was made at its full length, to be filled from the front."""
    return type(value) is list and bool(value) and value[-1] is None


def _filled(value: Any) -> int:
    return bisect.bisect(value, False, key=lambda item: item is None) if _has_free_slots(value) else len(value)


def capacity(value: Any) -> int:
    """The most items that a container takes before new ones replace old ones, or 0 if nothing says so."""
    return len(value) if _has_free_slots(value) else getattr(value, "maxlen", None) or 0


def is_followed_in_a_library(value: Any) -> bool:
    """Whether a jump follows this value when a library holds it.

    A library's place in a list of its own, and its caches, are left alone.
    """
    return type(value) not in (*iterators.OF_CONTAINERS, itertools.cycle) and not _may_gather(value)


def measure(value: Any) -> float | None:
    """The number that a jump follows of a value: itself, an iterator's position, or a length.

    None if it has none. It is an integer if the script may count by it.
    """
    if (at := iterators.position(value)) is not None:
        return at
    if type(value) in (list, deque):
        return _filled(value)
    if _may_gather(value):
        return float(len(value))
    if recipe := _recipe_of_number(value):  # it gets deeper with each addition
        return float(recipe.depth)
    if type(value) is Tensor and is_meta(value):
        axis = storage_of(value).joined_along
        return hint(value.shape[axis]) if axis is not None and axis < value.dim() else None
    return number_in(value)


def moved(value: Any, target: Any, rate: float) -> Any:
    """The value with this measure: itself, where it can be changed. A container grows by its last `rate` items.

    Only an integer can be given a symbol for its `target`.
    """
    if type(target) is SymInt:
        return target
    if _has_free_slots(value):
        start = _filled(value)
        for at in range(start, min(round(target), len(value))) if start else ():
            value[at] = value[at - min(max(round(rate), 1), start)]
    elif type(value) in (list, deque) and rate < 0:
        for _ in range(len(value) - max(round(target), 0)):
            value.pop()
    elif type(value) in (list, deque, tuple) or _may_gather(value):
        return _lengthened(value, max(min(round(target), _LONGEST) - len(value), 0), max(round(rate), 1))
    elif iterators.position(value) is not None:
        iterators.move_to(value, round(target))
    elif _is_cell(value):
        with really():
            value[...] = round(target) if type(number_in(value)) is int else target
    elif _recipe_of_number(value):  # it becomes unknown, as it would have in the steps that are skipped
        storage_of(value).value = None
    elif isinstance(value, Tensor) and measure(value) is not None:  # a number may have been moved under another name
        _join_more(value, round(target))
    elif plain(value) is not None:
        kind = int if type(value) is SymInt else type(value)
        return kind(round(target) if isinstance(plain(value), int) else target)
    return value


def _lengthened(value: Any, missing: int, rate: int) -> Any:
    """A container or an array with `missing` more items, which repeat its last `rate`."""
    if not missing or not len(value):
        return value
    if is_array(value):
        return _with_more_rows(value, missing, rate)
    items = itertools.islice(itertools.cycle(list(_items(value))[-rate:]), missing)
    if isinstance(value, dict):
        value.update(dict(zip(_new_keys(value), items, strict=False)))
        return value
    value += tuple(items)
    return value


def _with_more_rows(array: Any, missing: int, rate: int) -> Any:
    """An array with `missing` more rows. A large one repeats its last row throughout, which takes no memory."""
    count = len(array)
    with really():
        if array.nbytes // count * missing <= _LARGEST_COPY:
            return array[np.r_[:count, np.resize(np.arange(count)[-rate:], missing)]]
        spread: Any = torch.broadcast_to if isinstance(array, Tensor) else np.broadcast_to
        return spread(array[-1], (count + missing, *array.shape[1:]))


def _new_keys(table: dict[Any, Any]) -> Iterator[Hashable]:
    """Endless new keys for a dict, of the kind of its last one, so that they can still be sorted."""
    last = next(reversed(table))
    if type(last) is int:
        return itertools.count(max(key for key in table if type(key) is int) + 1)
    stem = last if type(last) is tuple else (last,)
    return (f"{last}+{each}" if isinstance(last, str) else (*stem, each) for each in itertools.count(len(table)))


def _join_more(tensor: Tensor, length: int) -> None:
    """Gives a tensor that `cat` made, in place, this length along the axis that was joined."""
    axis, shape = storage_of(tensor).joined_along or 0, list(tensor.shape)
    shape[axis] = length
    longer = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
    for each in (tensor, tensor._base) if tensor._base is not None else (tensor,):  # a slice holds its base
        each.data = longer
    storage_of(tensor).joined_along = axis
