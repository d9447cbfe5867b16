"""Finds a trace for every shape of a run, and rounds shapes up where that would take too many traces."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import cast

import numpy as np

from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.trace.evaluate import Columns, distinct, shape_at, take
from oomcheck.trace.symbols import Shape, Suffix, dims_of, suffix_of

MOST_PINNED_TRACES = 8
"""A run with more values of the pinned symbols than this is rounded."""
MOST_REGIONS = 16
"""After this many traces that pin nothing, what is left is rounded."""
RUNG_RATIO = 0.8
RUNGS, RUNGS_WITH_BATCH = 6, 14
"""Where the batch size is rounded too, short samples come in large batches, so the ladder has to reach further down."""


@dataclass(frozen=True)
class Coverage:
    shapes: Columns
    """The shapes as they are replayed, which may be rounded up."""
    traces: list[EstimatedTrace]
    trace_of: np.ndarray
    rounded: np.ndarray
    rounded_symbols: list[str]

    def part(self, rows: np.ndarray, more: Columns) -> "Coverage":
        """Some of the shapes, with `more` symbols."""
        shapes = {**take(self.shapes, rows), **more}
        return Coverage(shapes, self.traces, self.trace_of[rows], self.rounded[rows], self.rounded_symbols)

    def traced_at(self, row: int) -> EstimatedTrace:
        return cast(EstimatedTrace, self.traces[self.trace_of[row]])

    def compute(self, function: Callable[[EstimatedTrace, Columns], np.ndarray]) -> np.ndarray:
        """A figure for each shape, from its own trace."""
        values = np.zeros(len(self.trace_of))
        for number, traced in enumerate(self.traces):
            if len(rows := np.flatnonzero(self.trace_of == number)):
                values[rows] = function(traced, take(self.shapes, rows))
        return values


def volume(columns: Columns, power: int = 1) -> np.ndarray:
    """The batch size times each length to this power, which stands for a batch's weight before there is a trace."""
    product = columns["batch"].astype(float)
    for name in dims_of(columns):
        product = product * columns[name].astype(float) ** power
    return product


def cover(columns: Columns, trace_at: Callable[[Shape], EstimatedTrace]) -> Coverage:
    """Traces the heaviest shape that is left until every shape has a trace, rounding up if that takes too many."""
    shapes = {name: column.copy() for name, column in columns.items()}
    traces: list[EstimatedTrace] = []
    trace_of = np.full(len(shapes["batch"]), -1)
    rounded = np.zeros(len(trace_of), bool)
    symbols: list[str] = []

    def trace_row(row: int) -> EstimatedTrace:
        traced = trace_at(shape_at(shapes, row))
        rows = np.flatnonzero(trace_of < 0)
        if traced not in traces:
            traces.append(traced)
        trace_of[rows[traced.holds_over(take(shapes, rows))]] = traces.index(traced)
        return traced

    while len(left := np.flatnonzero(trace_of < 0)):
        pinned = trace_row(heaviest(shapes, left)).trace.pinned
        left = np.flatnonzero(trace_of < 0)
        if symbols or not len(left):
            continue
        if len(traces) >= MOST_REGIONS:
            symbols = [name for name in shapes if suffix_of(name) is not Suffix.PADDED]
        elif pinned and distinct({name: shapes[name][left] for name in pinned})[1].max() >= MOST_PINNED_TRACES:
            symbols = [name for name in pinned if suffix_of(name) is not Suffix.PADDED]
        if symbols:
            for row in _extremes(shapes):
                if trace_of[row] < 0:
                    trace_row(row)
            left = np.flatnonzero(trace_of < 0)
            tops = {name: int(shapes[name].max()) for name in dims_of(shapes)}
            for name, column in _round_up(take(shapes, left), symbols, tops).items() if len(left) else ():
                rounded[left] |= shapes[name][left] != column
                shapes[name][left] = column
    return Coverage(shapes, traces, trace_of, rounded, symbols)


def sharpen(
    coverage: Coverage,
    own: Columns,
    trace_at: Callable[[Shape], EstimatedTrace],
    overflows: Callable[[Coverage], np.ndarray],
) -> Coverage:
    """Bisects the shapes that overflow when rounded up, for the first that does as it is. `own` are the true shapes."""
    shapes = {name: column.copy() for name, column in coverage.shapes.items()}
    sharp = Coverage(
        shapes, list(coverage.traces), coverage.trace_of.copy(), coverage.rounded.copy(), coverage.rounded_symbols
    )
    weights, least_that_fails = volume(own), np.inf
    for _ in range(MOST_PINNED_TRACES):
        rows = np.flatnonzero(sharp.rounded & overflows(sharp) & (weights < least_that_fails))
        if not len(rows):
            break
        row = rows[np.argsort(weights[rows])[len(rows) // 2]]
        traced = trace_at(shape_at(own, row))
        if traced not in sharp.traces:
            sharp.traces.append(traced)
        within = np.all([column <= column[row] for column in own.values()], axis=0)
        lowered = sharp.rounded & within & (volume(shapes) >= weights[row])
        for name, column in own.items():
            shapes[name][lowered] = column[row]
        sharp.trace_of[lowered], sharp.rounded[row] = sharp.traces.index(traced), False
        if overflows(sharp)[row]:
            least_that_fails = weights[row]
    return sharp


def heaviest(shapes: Columns, rows: np.ndarray) -> int:
    """The row with the largest volume. Among equals, that with the most real content, and then one with padding."""
    ties = [shapes[part.of(name)][rows] for part in (Suffix.PADDED, Suffix.TOTAL) for name in dims_of(shapes)]
    return int(rows[np.lexsort([*ties, volume(shapes)[rows]])[-1]])


def _extremes(shapes: Columns) -> list[int]:
    """The shapes that are heaviest if memory goes with the square of the lengths, or with one of them alone."""
    measures = [volume(shapes, 2), *(shapes["batch"] * shapes[name].astype(float) for name in dims_of(shapes))]
    return [int(np.lexsort([volume(shapes), measure])[-1]) for measure in measures]


def _round_up(shapes: Columns, symbols: Collection[str], tops: dict[str, int]) -> dict[str, np.ndarray]:
    """The shapes with these symbols rounded up.

    Lengths go up to a ladder that hangs from the longest, so runs at other batch sizes can share its traces.
    """
    lengths = [name for name in tops if name in symbols]
    ranked = lengths or list(tops)
    batch_too = "batch" in symbols and len(np.unique(shapes["batch"])) > 2
    shares = RUNG_RATIO ** np.arange(RUNGS_WITH_BATCH if batch_too else RUNGS)
    ladders = {name: np.ceil(tops[name] * shares).astype(np.int64) for name in ranked}
    rung = np.full(len(shapes["batch"]), len(shares) - 1)
    for name in ranked:
        if np.ptp(shapes[name]):
            rung = np.minimum(rung, (ladders[name][:, None] >= shapes[name]).sum(0) - 1)

    result = dict(shapes)
    if batch_too:
        result["batch"] = _highest_in_group(shapes["batch"], rung)
    group = distinct({"rung": rung, "batch": result["batch"]})[1]
    for name in tops:
        if name in lengths:
            result[name] = ladders[name][rung] if np.ptp(shapes[name]) else shapes[name]
        if name in lengths or Suffix.TOTAL.of(name) in symbols:
            result[Suffix.PADDED.of(name)] = _highest_in_group(shapes[Suffix.PADDED.of(name)], group)
        full = result["batch"] * result[name]
        total = np.ceil(shapes[Suffix.TOTAL.of(name)] * (full / (shapes["batch"] * shapes[name]))).astype(np.int64)
        if Suffix.TOTAL.of(name) in symbols:
            result[name] = _highest_in_group(result[name], group)
            full, total = result["batch"] * result[name], _highest_in_group(total, group)
        result[Suffix.TOTAL.of(name)] = np.where(result[Suffix.PADDED.of(name)], np.minimum(total, full - 1), full)
    return result


def _highest_in_group(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    highest = np.zeros(group.max() + 1, np.int64)
    np.maximum.at(highest, group, values)
    return np.asarray(highest[group])
