"""A trace that can say, for many shapes at once and without a replay, how high its steps peak."""

from functools import cached_property

import numpy as np

from oomcheck.analysis.replay.peak_estimate import PeakEstimate
from oomcheck.analysis.replay.prepared_trace import PreparedTrace
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.trace.evaluate import Columns, distinct
from oomcheck.trace.schedule import StepKind
from oomcheck.trace.symbols import symbol_value


class EstimatedTrace(PreparedTrace):
    def peaks_over(self, columns: Columns, scratch: Scratch, *, elastic: bool, evaluation: bool = False) -> np.ndarray:
        """The estimated allocated peak of training, or of the evaluation, at each shape."""
        estimate = self._evaluation if evaluation else self._training
        used = {"batch", *self.sizes.expressions.symbols.values()}
        shapes, rows = distinct({name: symbol_value(columns, name) for name in sorted(used)})
        return np.take(estimate.peaks(shapes, self.sizes.weights(scratch, elastic=elastic)), rows)

    def resting_over(self, columns: Columns, scratch: Scratch) -> np.ndarray:
        """What training at each shape holds when an evaluation starts."""
        return self._evaluation.before(columns, self.sizes.weights(scratch, elastic=False))

    @cached_property
    def _training(self) -> PeakEstimate:
        return PeakEstimate(self, [self.step(StepKind.SETUP)], self.warm_up())

    @cached_property
    def _evaluation(self) -> PeakEstimate:
        batches = [self.step(StepKind.FIRST_EVALUATION), self.step(StepKind.NEXT_EVALUATION)]
        return PeakEstimate(self, [self.step(StepKind.SETUP), *self.warm_up()], batches)
