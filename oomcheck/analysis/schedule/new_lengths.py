"""Follows the lengths that a model has met, for one that builds and keeps a tensor at a new length."""

import numpy as np

from oomcheck.analysis.replay.prepared_trace import PreparedProgram, PreparedTrace
from oomcheck.trace.evaluate import Columns
from oomcheck.trace.schedule import NewLength, Renewal, ScheduledStep, StepKind, step_at
from oomcheck.trace.symbols import Shape, dims_of


def steps_at_new_lengths(at: NewLength, shapes: Columns, rows: np.ndarray) -> np.ndarray:
    """The steps of a run after which the model may hold more than ever."""
    lengths = np.array([shapes[name][rows] for name in dims_of(shapes)])
    if at is NewLength.UNSEEN:
        return np.asarray(np.unique(lengths, axis=1, return_index=True)[1])
    return np.flatnonzero((lengths[:, 1:] > np.maximum.accumulate(lengths, axis=1)[:, :-1]).any(0)) + 1


class LengthsMet:
    def __init__(self, first: Shape) -> None:
        self._last = self._longest = _lengths(first)
        self._seen, self._renewals = {self._last}, 0

    def program(self, traced: PreparedTrace, kind: StepKind, time: int, shape: Shape) -> PreparedProgram:
        """The program that the next step runs, after `time` updates."""
        trace, usual = traced.trace, traced.step(kind, time)
        if trace.renewal is None or usual is not traced.step(kind, trace.warm_up):
            return usual
        step = self._step_for(trace.renewal, kind, shape)
        return traced.prepared(trace.programs[step.program]) if step else usual

    def _step_for(self, renewal: Renewal, kind: StepKind, shape: Shape) -> ScheduledStep | None:
        """The step that runs if this batch's length is a new one."""
        lengths, full = _lengths(shape), self._renewals >= max(step.start for step in renewal.schedule) > 0
        if renewal.at is NewLength.LONGER:
            new = any(length > longest for length, longest in zip(lengths, self._longest, strict=True))
        elif renewal.at is NewLength.CHANGED or full:  # a cache that is full may have dropped any length
            new = lengths != self._last
        else:
            new = lengths not in self._seen
        if not new or all(step.kind is not kind for step in renewal.schedule):
            return None
        self._last, self._longest = lengths, tuple(map(max, lengths, self._longest))
        self._seen.add(lengths)
        self._renewals += 1
        return step_at(renewal.schedule, kind, self._renewals - 1)


def _lengths(shape: Shape) -> tuple[int, ...]:
    return tuple(shape[name] for name in dims_of(shape))
