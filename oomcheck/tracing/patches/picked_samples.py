"""Has a loop that picks its samples at random pick the largest once, as a long run would sooner or later."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import current
from oomcheck.tracing.sample_tables import FEWEST_SAMPLES, SampleTables, bulk

_FIRST_TURN = 4
"""In how many steps a line must draw before it is made to pick the largest.

By then its table has been looked into, and its range's ends have been tried.
"""
_MOST_PICKS = 64
"""The most picks that one line is made to take, since it may be given a new list each time."""


@dataclass
class _Line:
    steps: set[int] = field(default_factory=set)
    """The first few steps in which the line drew."""
    picked: set[Hashable] = field(default_factory=set)
    """The indices that it has been made to draw, and the lists whose largest sample it has."""


def with_largest_sample(drawn: Any, args: Sequence[Any]) -> Any:
    """A draw of samples or indices, made to start with the largest sample once for each line of a script's loop."""
    population = next((each for each in args[:2] if _count(each) >= FEWEST_SAMPLES - 1), None)
    if population is None or (line := _line_in_turn()) is None:
        return drawn
    if type(population) is int or isinstance(population[0], Real):
        if (index := next((each for each in _largest(population) if each not in line.picked), None)) is None:
            return drawn
        line.picked.add(index)
        return _with_index_first(drawn, index)
    if (key := (id(population),)) in line.picked or not isinstance(population, list | tuple | deque):
        return drawn
    line.picked.add(key)
    largest, is_one = max(population, key=bulk), any(each is drawn for each in population)
    return largest if is_one else [largest, *drawn[1:]][: len(drawn)] if type(drawn) is list else drawn


def _count(population: Any) -> int:
    is_row = isinstance(population, list | tuple | range | deque) or getattr(population, "ndim", 0) == 1
    return len(population) if is_row else population if type(population) is int else 0


def _line_in_turn() -> _Line | None:
    """The state of the running line if it is due to pick the largest sample, and otherwise None."""
    tracing = current()
    if not tracing.is_steered or not tracing.started or tracing.fetching:
        return None
    line: _Line = tracing.kept.setdefault((_Line, current_line()), _Line())
    if len(line.steps) < _FIRST_TURN:
        line.steps.add(len(tracing.recorder.programs))
    return line if len(line.steps) == _FIRST_TURN and len(line.picked) < _MOST_PICKS else None


def _largest(population: Any) -> list[int]:
    """The indices of the largest samples in the tables that these numbers may index."""
    tables = current().part(SampleTables)
    if type(population) is int:  # Python's `randint` is given the last index, and the others the count
        return tables.largest_among(population) or tables.largest_among(population + 1)
    return [index for index in tables.largest_among(len(population)) if index in population]


def _with_index_first(drawn: Any, index: int) -> Any:
    """A draw with `index` first. If it was drawn already, it changes places, so that a permutation stays one."""
    if isinstance(drawn, int | np.integer):
        return type(drawn)(index)
    row: Any = drawn.reshape(-1) if hasattr(drawn, "reshape") else drawn if type(drawn) is list else []
    indices = row.tolist() if hasattr(row, "tolist") else list(row)
    if set(map(type, indices)) == {int}:
        row[indices.index(index) if index in indices else 0], row[0] = indices[0], index
    return drawn
