"""The lists and dicts of samples that a script's own loop picks from, with the size of each sample.

An index then says how large its sample is, so that a jump can land on the largest, and a random draw can pick it.
"""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from oomcheck.meta.storage import is_meta
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import really

FEWEST_SAMPLES = 256
"""A shorter table is gone through long before any jump, or is a batch."""
_MOST_TABLES, _MOST_FIELDS, _DEEPEST = 8, 16, 2
_NUMBERS = (int, float, bool, type(None))


def bulk(item: Any, depth: int = 0) -> int:
    """How many numbers or letters a sample holds."""
    if isinstance(item, Tensor | np.ndarray):
        return math.prod(map(hint, item.shape))
    if type(item) in _NUMBERS:
        return 0
    fields = item if isinstance(item, list | tuple | dict) else getattr(item, "__dict__", None)
    if fields is None or len(fields) > _MOST_FIELDS or depth == _DEEPEST:
        return len(item) if isinstance(item, str | bytes | list | tuple | dict) else 0
    return sum(bulk(each, depth + 1) or 1 for each in (fields.values() if isinstance(fields, dict) else fields))


class _Table(NamedTuple):
    sizes: np.ndarray
    places: dict[Hashable, int] | None
    """Those of a dict's keys."""


class SampleTables:
    def __init__(self) -> None:
        self._lengths: dict[int, int] = {}
        """Of each table that has been measured, by its `id`. None is held, since it may hold tensors."""
        self._tables: dict[int, _Table] = {}
        """Those whose samples differ in size."""

    def note(self, table: Any) -> None:
        """Takes a long one that is looked into. One that grows, as a replay buffer does, is measured as it doubles."""
        if len(table) < 2 * self._lengths.get(id(table), 0):
            return
        self._lengths[id(table)], is_dict = len(table), isinstance(table, dict)
        items: Iterable[Any] = table.values() if is_dict else table
        if type(next(iter(items))) not in _NUMBERS and np.ptp(sizes := np.fromiter(map(bulk, items), np.int64)):
            self._tables[id(table)] = _Table(sizes, {key: at for at, key in enumerate(table)} if is_dict else None)
            self._tables = dict(sorted(self._tables.items(), key=lambda each: -len(each[1].sizes))[:_MOST_TABLES])

    def leads_to_samples(self, table: Any, index: int) -> bool:
        """Whether a table is one of them, or holds at this place an index into one."""
        is_index = isinstance(table, list | tuple | np.ndarray | Tensor) and 0 <= index < len(table)
        with really():
            return id(table) in self._tables or (is_index and self.named_by(table[index]) > 0)

    def named_by(self, item: Any) -> int:
        """The size of the largest sample that an index, a key or a batch of them names, summed over the tables."""
        if not self._tables:
            return 0
        names = _as_names(item)
        return sum(int(_sizes_in(table, names).max(initial=0)) for table in self._tables.values())

    def named_by_each(self, indices: np.ndarray) -> np.ndarray:
        return sum((_sizes_in(table, indices) for table in self._tables.values()), np.zeros(len(indices), np.int64))

    def largest_among(self, count: int) -> int | None:
        """The index of the largest sample, if a list holds so many."""
        alike = [each.sizes for each in self._tables.values() if len(each.sizes) == count and each.places is None]
        return int(np.sum(alike, 0).argmax()) if alike else None


def is_long_table(value: Any) -> bool:
    is_of_objects = type(value) is np.ndarray and value.dtype == object and value.ndim == 1
    return (type(value) in (list, tuple, dict) or is_of_objects) and len(value) >= FEWEST_SAMPLES


def _as_names(item: Any) -> Any:
    if type(item) is Tensor and not is_meta(item) and item.dim() < 2 and not item.is_floating_point():
        with really():
            item = item.tolist()
    if isinstance(item, np.ndarray):
        return item.ravel() if item.dtype.kind in "iuU" and item.ndim < 2 else ()
    return [
        each for each in (item if type(item) in (list, tuple) else [item]) if isinstance(each, int | np.integer | str)
    ]


def _sizes_in(table: _Table, names: Any) -> np.ndarray:
    """0 for a name that is none of its own."""
    if table.places is not None:
        names = [table.places.get(each, -1) for each in names]
    places = np.asarray(names)
    if places.dtype.kind not in "iu":
        return np.zeros(len(places), np.int64)
    return np.where(
        (places >= 0) & (places < len(table.sizes)), table.sizes[places.astype(np.int64) % len(table.sizes)], 0
    )
