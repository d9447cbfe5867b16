"""Chooses, for each batch of a script's run, the traced step that stands in for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oomcheck.trace.evaluate import Columns, Expressions, distinct
from oomcheck.trace.symbols import BATCH, CONTENT, LAYOUT, Shape, dims_of, symbol_value

UNCOVERED = -1


class Candidate(NamedTuple):
    example: Shape
    guards: Expressions
    reads_content: bool

    def holds(self, shapes: Columns) -> np.ndarray:
        # Nearly every batch has a content of its own, which guards seldom read.
        read, rows = distinct({name: symbol_value(shapes, name) for name in (BATCH, *self.guards.symbols.values())})
        return np.asarray(self._comparable(shapes) & np.take(self.guards.over(read).all(0), rows))

    def covers(self, shapes: Columns) -> np.ndarray:
        """Which shapes are no larger than the traced one in any respect."""
        covered = self._comparable(shapes)
        for name in (BATCH, *dims_of(shapes)):
            covered &= shapes[name] <= self.example[name]
        return covered

    def _comparable(self, shapes: Columns) -> np.ndarray:
        alike = shapes[LAYOUT] == self.example[LAYOUT]
        return np.asarray(alike & (shapes[CONTENT] <= self.example[CONTENT]) if self.reads_content else alike)


class Choice(NamedTuple):
    candidate: np.ndarray
    """For each shape an index, or `UNCOVERED`."""
    holds: np.ndarray
    """Where this is false, the shape is rounded up to the candidate's own."""


def weight(shapes: Columns) -> np.ndarray:
    """Ranks batches before there is a trace: by their padded size, and among equals by their content."""
    size = np.prod([shapes[name].astype(float) for name in (BATCH, *dims_of(shapes))], 0)
    return np.asarray(size + shapes[CONTENT] / (shapes[CONTENT].max() + 1))


def choose(candidates: Sequence[Candidate], shapes: Columns) -> Choice:
    """The first candidate that holds at each shape. Failing that, the smallest that is at least as large."""
    chosen = np.full(len(shapes[BATCH]), UNCOVERED)
    for index in reversed(range(len(candidates))):
        chosen[candidates[index].holds(shapes)] = index
    holds = chosen != UNCOVERED
    if candidates and not holds.all():
        weights = weight({name: np.array([each.example[name] for each in candidates]) for name in shapes})
        for index in np.argsort(-weights, kind="stable").tolist():
            chosen[~holds & candidates[index].covers(shapes)] = index
    return Choice(chosen, holds)
