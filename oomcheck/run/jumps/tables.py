"""Finds the places in a script's own table, such as a list of batches or of lengths, that a jump must not pass over."""

import array
import bisect
import gc
import itertools
import math
import sys
from collections.abc import Collection, Hashable, Iterable, Mapping, MappingView, Sequence, Set, ValuesView
from typing import Any

import numpy as np
import torch

from oomcheck.meta.state import current, untraced
from oomcheck.meta.storage import is_meta
from oomcheck.meta.values.recipes import as_numbers
from oomcheck.run.batches.records import MOST_KINDS, Records
from oomcheck.run.jumps.loops import COUNTS_STEP, measure
from oomcheck.tracing.sample_tables import (
    MOST_COLUMNS,
    SampleTables,
    are_offsets,
    bulk,
    holds_sequences,
    unpadded_lengths,
)

_MOST_ITEMS = 2_000_000


def indexed_by(value: Any) -> Any:
    """The DataFrame or Series behind `iloc`, `loc` and their kin. Anything else stays as it is."""
    return value.obj if type(value).__module__ == "pandas.core.indexing" else value


def _is_of_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def is_table(value: Any) -> bool:
    """Whether a value is a container whose items may tell sizes.

    An array must hold single numbers, a few integers in each row, or padded sequences.
    """
    if holds_sequences(value):
        return True
    if type(value) is torch.Tensor and not is_meta(value):
        is_row, holds_integers = value.dtype is not torch.bfloat16, value.dtype in (torch.int32, torch.int64)
    elif isinstance(value, np.memmap) and value.size > _MOST_ITEMS:  # a corpus's tokens, which would have to be read
        return False
    elif isinstance(value, np.ndarray):
        is_row, holds_integers = value.dtype.kind in "biufO", value.dtype.kind in "iu"
    else:
        return isinstance(value, list | tuple | dict | array.array | Set | ValuesView) or _is_of_pandas(value)
    return is_row if value.ndim == 1 else holds_integers and value.ndim == 2 and value.shape[1] <= MOST_COLUMNS


def is_dataset(value: Any) -> bool:
    """Whether it makes its items as they are asked for, so that none can be measured beforehand."""
    return not isinstance(value, Sequence | Mapping | np.ndarray | torch.Tensor | torch.nn.Module)


class Tables:
    def __init__(self) -> None:
        self._records: dict[tuple[Hashable, type, int, bool], list[int]] = {}

    def until_record(self, table: Collection[Any], index: int, is_backward: bool = False) -> float:
        """How many places lie between this one and the next whose item is larger than all before it."""
        key = _identity(table), type(table), len(table), is_backward
        if key not in self._records:
            self._records[key] = sorted({place for each in _columns(table) for place in _records(each, is_backward)})
        places, index = self._records[key], -index if is_backward else index
        return places[at] - index if (at := bisect.bisect_right(places, index)) < len(places) else math.inf


def _identity(table: Any) -> Hashable:
    """What identifies a table.

    A dict's view and a DataFrame's column are made anew each time, so their own `id` does not.
    """
    if _is_of_pandas(table) and table.ndim == 1:
        return values.ctypes.data if isinstance(values := table.values, np.ndarray) else id(values)
    return id(gc.get_referents(table)[0] if isinstance(table, MappingView) else table)


def _columns(table: Any) -> list[Any]:
    """The sequences in a table that may each set records. Offsets come with their differences."""
    if holds_sequences(table):
        return [unpadded_lengths(table)]
    if _is_of_pandas(table):
        columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
        rows = filter(is_table, (each.to_numpy() for each in columns))
        return [np.fromiter(map(bulk, row), np.int64) if row.dtype == object else row for row in rows]
    is_array = isinstance(table, torch.Tensor | np.ndarray)
    if is_array and table.ndim == 2:
        with untraced():
            return list(table.T)
    holds_integers = type(table) is list and set(map(type, table)) == {int}
    numbers = as_numbers(table if is_array else np.array(table)) if is_array or holds_integers else None
    return [table, np.diff(numbers)] if numbers is not None and are_offsets(numbers) else [table]


def _records(table: Any, is_backward: bool) -> list[int]:
    """The places of the items that set a record. Going backward, they are negated, so that they still rise."""
    records, way = Records(), -1 if is_backward else 1
    return [way * place for place, item in _candidates(table, is_backward) if records.is_set_by(measure(item))]


def _candidates(table: Any, is_backward: bool) -> Iterable[tuple[int, Any]]:
    """Items with their places. Of an array, which may hold a corpus's tokens, only those that may set a record."""
    if isinstance(table, dict):
        return ((key, table[key]) for key in sorted((key for key in table if type(key) is int), reverse=is_backward))
    way = -1 if is_backward else 1
    if not isinstance(table, torch.Tensor | np.ndarray) or table.dtype == object:
        return list(enumerate(itertools.islice(table, _MOST_ITEMS)))[::way]
    with untraced():
        numbers = np.asarray(table.detach() if isinstance(table, torch.Tensor) else table)
    rows = numbers, *current().part(SampleTables).named_by_each(numbers)
    places = np.unique(np.concatenate([_first_of_each_kind(numbers[::way]), *(_rising(row[::way]) for row in rows)]))
    places = len(numbers) - 1 - places if is_backward else places
    return zip(places.tolist(), numbers[places].tolist(), strict=True)


def _first_of_each_kind(numbers: np.ndarray) -> np.ndarray:
    """The first place of each value, if there are few values. The start of a corpus's tokens already has many."""
    for part in (numbers[: MOST_KINDS**2], numbers):
        if len(places := np.unique(part, return_index=True)[1]) > MOST_KINDS:
            return places[:0]
    return places


def _rising(numbers: np.ndarray) -> np.ndarray:
    """The places of the numbers that pass all before them by a step."""
    highest = np.fmax.accumulate(numbers)
    places = np.flatnonzero(np.r_[True, highest[1:] > highest[:-1]][: len(numbers)])
    steps = np.floor(np.log(np.maximum(numbers[places].astype(float), 1)) / math.log(COUNTS_STEP))
    return places[np.union1d(np.unique(steps, return_index=True)[1], np.arange(len(places))[-1:])]
