"""One kind of step of a script, as a trace of its own."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.replay.peak_estimate import PeakEstimate
from oomcheck.analysis.replay.prepared_trace import PreparedProgram
from oomcheck.analysis.replay.size_slots import Lean, Scratch
from oomcheck.trace.evaluate import Columns, as_columns, distinct
from oomcheck.trace.format import Trace
from oomcheck.trace.schedule import TRAINING_KINDS, ScheduledStep, StepKind
from oomcheck.trace.script import ScriptStep
from oomcheck.trace.symbols import BATCH


class StepTrace(EstimatedTrace):
    def __init__(self, whole: Trace, index: int) -> None:
        assert whole.script
        self.about: ScriptStep = whole.script.steps[index]
        self.kind = whole.schedule[index].kind
        self.shapes = [
            dict(zip(self.about.shapes, row, strict=True)) for row in zip(*self.about.shapes.values(), strict=True)
        ]
        self.repeats_itself = not self.about.change
        own = {"guards": self.about.guards, "example": self.shapes[0], "programs": [whole.programs[index]]}
        super().__init__(replace(whole, **own, schedule=[ScheduledStep(self.kind, 0)], script=None))  # type: ignore[arg-type]

    @property
    def trains(self) -> bool:
        return self.kind in TRAINING_KINDS

    @property
    def updates(self) -> bool:
        return self.kind is StepKind.UPDATE

    @cached_property
    def program(self) -> PreparedProgram:
        return self.step(self.kind)

    def peaks_over(self, columns: Columns, scratch: Scratch, *, elastic: bool, evaluation: bool = False) -> np.ndarray:
        """How far the step's peak lies above its start, at each shape.

        What it frees of earlier steps is taken to be as when it first ran.
        """
        return np.asarray(self._own_peaks(columns, scratch, elastic) - self._freed_before_peak)

    def _own_peaks(self, columns: Columns, scratch: Scratch, elastic: bool) -> np.ndarray:
        used = {BATCH, *self.sizes.expressions.symbols.values()}
        if not self.sizes.kinds:
            return np.zeros(len(columns[BATCH]))
        shapes, rows = distinct({name: columns[name] for name in sorted(used)})
        return np.take(self._estimate.peaks(shapes, self.sizes.weights(scratch, elastic=elastic)), rows)

    @property
    def _used_nodes(self) -> Iterable[int]:
        """The nodes of this step's tensors alone, since the other kinds of step have symbols of their own."""
        return {node for tensor in self.trace.programs[0].tensors for node in (tensor.size, *tensor.shape)}

    @cached_property
    def _estimate(self) -> PeakEstimate:
        return PeakEstimate(self, [], [self.program])

    @cached_property
    def _freed_before_peak(self) -> float:
        own = self._own_peaks(as_columns(self.shapes[:1]), Scratch(1, Lean.EXPECTED), True)[0]
        return max(float(own - self.about.rise), 0)


def steps_of(whole: Trace) -> list[StepTrace]:
    assert whole.script
    return [StepTrace(whole, index) for index in range(len(whole.script.steps))]
