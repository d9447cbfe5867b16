"""Has a loop that picks its samples at random pick the largest once, as a long run would sooner or later."""

from collections import deque
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import current
from oomcheck.tracing.sample_tables import FEWEST_SAMPLES, SampleTables, bulk

_TURN = 4
"""The steps in which a line has drawn by then. Its table has been looked into, and its range's ends have been tried."""


def with_largest_sample(drawn: Any, args: Sequence[Any]) -> Any:
    """Once for each line of a script's loop, a draw of samples or of their indices starts with the largest sample."""
    population = next((each for each in args[:2] if _count(each) >= FEWEST_SAMPLES - 1), None)
    if population is None or not _is_its_turn():
        return drawn
    if type(population) is int or isinstance(population[0], Real):
        index = _index_of_largest(population)
        return drawn if index is None else _with_index_first(drawn, index)
    if isinstance(population, np.ndarray):
        return drawn
    largest, is_one = max(population, key=bulk), any(each is drawn for each in population)
    return largest if is_one else [largest, *drawn[1:]][: len(drawn)] if type(drawn) is list else drawn


def _count(population: Any) -> int:
    is_row = isinstance(population, list | tuple | range | deque) or getattr(population, "ndim", 0) == 1
    return len(population) if is_row else population if type(population) is int else 0


def _is_its_turn() -> bool:
    tracing = current()
    if not tracing.is_steered or not tracing.started or tracing.fetching:
        return False
    steps = tracing.kept.setdefault(("steps that picked", current_line()), set())
    if len(steps) == _TURN:
        return False
    steps.add(len(tracing.recorder.programs))
    return len(steps) == _TURN


def _index_of_largest(population: Any) -> int | None:
    tables = current().part(SampleTables)
    index = tables.largest_among(_count(population))
    if type(population) is int:  # Python's `randint` is given the last index, and the others the count
        return tables.largest_among(population + 1) if index is None else index
    return index if index is not None and index in population else None


def _with_index_first(drawn: Any, index: int) -> Any:
    """One that is among them already changes places, so that a permutation stays one."""
    if isinstance(drawn, int | np.integer):
        return type(drawn)(index)
    row: Any = drawn.reshape(-1) if hasattr(drawn, "reshape") else drawn if type(drawn) is list else []
    indices = row.tolist() if hasattr(row, "tolist") else list(row)
    if set(map(type, indices)) == {int}:
        row[indices.index(index) if index in indices else 0], row[0] = indices[0], index
    return drawn
