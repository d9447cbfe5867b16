"""Finds the places in a script's own table, such as a list of batches or of lengths, that a jump must not pass over."""

import bisect
import gc
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, MappingView, Sequence, Set, ValuesView
from typing import Any

import numpy as np
import torch

from oomcheck.meta.state import current, untraced
from oomcheck.meta.storage import is_meta
from oomcheck.run.jumps.loops import COUNTS_STEP, measure
from oomcheck.tracing.sample_tables import SampleTables

_MOST_ITEMS = 2_000_000


def is_table(value: Any) -> bool:
    """The rows of an array are alike, so only one of single numbers can say a size."""
    if type(value) is torch.Tensor:
        return value.dim() == 1 and not is_meta(value) and value.dtype is not torch.bfloat16
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "biufO"
    return type(value) in (list, tuple, dict) or isinstance(value, Set | ValuesView)


def is_dataset(value: Any) -> bool:
    """Whether it makes its items as they are asked for, so that none can be measured beforehand."""
    return not isinstance(value, Sequence | Mapping | np.ndarray | torch.Tensor | torch.nn.Module)


class Tables:
    def __init__(self) -> None:
        self._records: dict[tuple[int, type, int], list[int]] = {}

    def until_record(self, table: Collection[Any], index: int) -> float:
        """How many places lie between this one and the next whose item is larger than all before it."""
        viewed = (
            gc.get_referents(table)[0] if isinstance(table, MappingView) else table
        )  # a view is made anew each time
        key = id(viewed), type(table), len(table)
        if key not in self._records:
            self._records[key] = _records(table)
        places = self._records[key]
        return places[at] - index if (at := bisect.bisect_right(places, index)) < len(places) else math.inf


def _records(table: Any) -> list[int]:
    places, largest = [], list[float]()
    for place, item in _candidates(table):
        pairs = list(itertools.zip_longest(measure(item), largest, fillvalue=0))
        if any(size > most for size, most in pairs):
            places.append(place)
            largest = [max(pair) for pair in pairs]
    return places


def _candidates(table: Any) -> Iterable[tuple[int, Any]]:
    """Items with their places. Of an array, which may hold a corpus's tokens, only those that rise."""
    if type(table) is dict:
        return sorted(((key, item) for key, item in table.items() if type(key) is int), key=lambda pair: pair[0])
    if not isinstance(table, torch.Tensor | np.ndarray) or table.dtype == object:
        return enumerate(itertools.islice(table, _MOST_ITEMS))
    with untraced():
        numbers = np.asarray(table.detach() if isinstance(table, torch.Tensor) else table)
    if numbers.dtype == bool:
        return sorted((int(place), numbers[place]) for place in (numbers.argmin(), numbers.argmax()))
    rows = numbers, *current().part(SampleTables).named_by_each(numbers)
    places = np.unique(np.concatenate(list(map(_rising, rows))))
    return zip(places.tolist(), numbers[places].tolist(), strict=True)


def _rising(numbers: np.ndarray) -> np.ndarray:
    """The places of those that pass all before them by a step."""
    highest = np.fmax.accumulate(numbers)
    places = np.flatnonzero(np.r_[True, highest[1:] > highest[:-1]][: len(numbers)])
    steps = np.floor(np.log(np.maximum(numbers[places].astype(float), 1)) / math.log(COUNTS_STEP))
    return places[np.union1d(np.unique(steps, return_index=True)[1], np.arange(len(places))[-1:])]
