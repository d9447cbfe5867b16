"""The tables of samples, or of their lengths, that a script's own loop picks from, with the size of each sample.

An index then says how large its sample is, so that a jump can land on the largest, and a random draw can pick it.
"""

import math
from collections.abc import Hashable, Iterable
from itertools import repeat
from numbers import Integral, Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oomcheck.meta.storage import allocation_of, is_meta
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import KnownTensor, as_numbers, data_in, known_tensor, really

FEWEST_SAMPLES = 256
"""A shorter table is gone through long before any jump, or is a batch."""
_MOST_LENGTHS = 2_000_000
"""A longer row of integers holds tokens."""
MOST_COLUMNS, _MOST_TOKENS = 16, 2**28
"""A matrix of integers with more columns holds sequences, and no records."""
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
    identity: int
    """The table's `id`. The table is not held, since it may hold tensors."""
    sizes: np.ndarray
    places: dict[Hashable, int] | None
    """For a dict, the place of each key in `sizes`."""
    holds_samples: bool
    """False for a table of integers, which may be lengths, but as well labels or indices."""

    def sizes_at(self, names: Any) -> np.ndarray:
        """The size of the sample that each index or key names, or 0 where the table has none such."""
        places = np.asarray(names) if self.places is None else np.fromiter(map(self.places.get, names, repeat(-1)), int)
        if places.dtype.kind not in "iu":
            return np.zeros(len(places), np.int64)
        is_inside = (places >= 0) & (places < len(self.sizes))
        return np.where(is_inside, self.sizes[places * is_inside], 0)


class SampleTables:
    def __init__(self) -> None:
        self._lengths: dict[int, int] = {}
        """The length of each table when it was last measured, by its `id`."""
        self._tables: list[_Table] = []
        """The tables whose samples differ in size. Once there are too many, a new one replaces the shortest."""
        self._from_card: dict[KnownTensor, Tensor | None] = {}

    def from_card(self, table: Tensor) -> Tensor | None:
        """A real tensor for one on the card, if that holds integers which the set-up has put there."""
        allocation = allocation_of(table) if type(table) is Tensor and not table.is_floating_point() else None
        if allocation is None or allocation.made_in or not (known := known_tensor(table)) or known.symbols:
            return None
        is_wanted = not known.layout.offset and table.numel() >= FEWEST_SAMPLES and len(self._from_card) < _MOST_TABLES
        if is_wanted and known not in self._from_card:
            self._from_card[known] = data_in(table)
        return self._from_card.get(known)

    def note(self, table: Any) -> None:
        """Measures a long table that is looked into.

        One that grows, like a replay buffer, is measured as it doubles.
        """
        if len(table) < 2 * self._lengths.get(id(table), 0):
            return
        self._lengths[id(table)] = len(table)
        if (new := _measured(table)) is None or not np.ptp(new.sizes):
            return
        tables, same = self._tables, [at for at, each in enumerate(self._tables) if each.identity == new.identity]
        if same or len(tables) == _MOST_TABLES:
            tables[same[0] if same else int(np.argmin([len(each.sizes) for each in tables]))] = new
        else:
            tables.append(new)

    def named_by(self, item: Any) -> list[int]:
        """For each table, the size of the largest sample that an index, a key or a batch of them names."""
        names = _as_names(item) if self._tables else ()
        return [int(table.sizes_at(names).max(initial=0)) for table in self._tables]

    def named_by_each(self, indices: np.ndarray) -> list[np.ndarray]:
        return [table.sizes_at(indices) for table in self._tables]

    def leads_to_samples(self, table: Any, index: int) -> bool:
        """Whether a table holds samples, or holds at this place an index into another table."""
        is_row = isinstance(table, list | tuple | np.ndarray | Tensor) and 0 <= index < len(table)
        with really():
            names = _as_names(table[index]) if is_row else ()
        return any(
            each.holds_samples if each.identity == id(table) else each.sizes_at(names).any() for each in self._tables
        )

    def largest_among(self, count: int) -> list[int]:
        """For each table of `count` samples that is no dict, the index of its largest sample."""
        rows = (each.sizes for each in self._tables if len(each.sizes) == count and each.places is None)
        return list(dict.fromkeys(int(sizes.argmax()) for sizes in rows))


def is_long_table(value: Any) -> bool:
    is_row = (type(value) is np.ndarray or (type(value) is Tensor and not is_meta(value))) and value.ndim == 1
    return (is_row or type(value) in (list, tuple, dict) or holds_sequences(value)) and len(value) >= FEWEST_SAMPLES


def holds_sequences(value: Any) -> bool:
    """Whether a value is a real matrix with the tokens or the mask of one sample in each row, padded to one length."""
    is_real = type(value) is np.ndarray or (type(value) is Tensor and not is_meta(value))
    rows = as_numbers(value) if is_real and value.ndim == 2 and value.shape[1] > MOST_COLUMNS else None
    return rows is not None and 0 < rows.size <= _MOST_TOKENS and (rows.dtype.kind != "f" or _is_mask(rows[0]))


def _is_mask(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def unpadded_lengths(sequences: Any) -> np.ndarray:
    """The length of each row without its padding.

    Tokens are taken to be padded with the commonest first or last one, whichever fills more of the matrix.
    """
    rows = as_numbers(sequences)
    assert rows is not None
    edges = [np.unique(rows[:, at], return_counts=True) for at in (0, -1)]
    pads = {0} if _is_mask(rows) else {values[counts.argmax()] for values, counts in edges}
    lengths: np.ndarray = min(((rows != pad).sum(1) for pad in pads), key=np.sum)
    return lengths


def _measured(table: Any) -> _Table | None:
    """The sizes of a table's samples, or None if it holds neither samples nor integers that may be lengths."""
    if holds_sequences(table):
        return _Table(id(table), unpadded_lengths(table), None, holds_samples=True)
    items: Iterable[Any] = table.values() if type(table) is dict else table
    if type(table) is Tensor:
        with really():
            items = table.numpy() if table.dtype in (torch.int32, torch.int64) else [None]
    places = {key: at for at, key in enumerate(table)} if type(table) is dict else None
    if not isinstance(first := next(iter(items)), Number | np.generic | None):
        return _Table(id(table), np.fromiter(map(bulk, items), np.int64), places, holds_samples=True)
    if not isinstance(first, Integral) or len(table) > _MOST_LENGTHS or places is not None:
        return None
    lengths = items if isinstance(items, np.ndarray) else [each if type(each) is int else 0 for each in items]
    sizes = np.array(lengths, float).clip(0, 2**62).astype(np.int64)
    return _Table(id(table), np.diff(sizes) if are_offsets(sizes) else sizes, None, holds_samples=False)


def are_offsets(numbers: np.ndarray) -> bool:
    """Whether the numbers start at 0 and never fall, as the starts of the samples in a packed corpus do."""
    return len(numbers) > 1 and numbers[0] == 0 and bool((numbers[1:] >= numbers[:-1]).all())


def _as_names(item: Any) -> Any:
    """The indices or keys that an item is or holds, as a flat sequence."""
    if type(item) is Tensor and not is_meta(item) and item.dim() < 2 and not item.is_floating_point():
        with really():
            item = item.tolist()
    if isinstance(item, np.ndarray):
        return np.asarray(item).ravel() if item.dtype.kind in "iuU" and item.ndim < 2 else ()
    several = item if type(item) in (list, tuple) else [item]
    return [each for each in several if isinstance(each, int | np.integer | str)]
