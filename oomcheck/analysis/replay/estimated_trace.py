"""A trace that can say, for many shapes at once and without a replay, how high its steps peak and what they leak."""

from functools import cached_property

import numpy as np

from oomcheck.analysis.replay.peak_estimate import PeakEstimate, highest_sum, net_counts
from oomcheck.analysis.replay.prepared_trace import PreparedTrace
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.trace.evaluate import Columns, Expressions, distinct
from oomcheck.trace.schedule import StepKind
from oomcheck.trace.symbols import GROWN, symbol_value

_FAR = 1024
"""After so many updates, what grows has come to set the peak."""


class EstimatedTrace(PreparedTrace):
    def peaks_over(self, columns: Columns, scratch: Scratch, *, elastic: bool, evaluation: bool = False) -> np.ndarray:
        estimate = self._evaluation if evaluation else self._training
        used = {"batch", *self.sizes.expressions.symbols.values()}
        shapes, rows = distinct({name: symbol_value(columns, name) for name in sorted(used)})
        return np.take(estimate.peaks(shapes, self.sizes.weights(scratch, elastic=elastic)), rows)

    def resting_over(self, columns: Columns, scratch: Scratch) -> np.ndarray:
        """What training at each shape holds when an evaluation starts."""
        return self._evaluation.before(columns, self.sizes.weights(scratch, elastic=False))

    def growth_over(self, columns: Columns, scratch: Scratch, accumulation: int) -> np.ndarray:
        """The bytes that a step at each shape leaves behind for good, on average over an update."""
        if not self.trace.growth:
            return np.zeros(len(columns["batch"]))
        update = self.update(self.trace.usual_update(self.trace.growth_ends))
        times = [1] * len(update) if accumulation == 1 or self.trace.accumulation else [1, accumulation - 2, 1]
        counts = net_counts(self, [self.step(StepKind.SETUP), *self.warm_up(), *update], update)
        per_step = np.array(times) @ counts / accumulation
        return highest_sum(self.sizes, per_step[None], columns, self.sizes.weights(scratch, elastic=False)).clip(0)

    def stretch_over(self, columns: Columns, scratch: Scratch, accumulation: int) -> np.ndarray:
        """By how much each step's peak passes that of the step before, through tensors that get larger."""
        if self.trace.grows_from is None:
            return np.zeros(len(columns["batch"]))
        near, far = (
            self.peaks_over({**columns, GROWN: np.full(len(columns["batch"]), updates)}, scratch, elastic=False)
            for updates in (_FAR, 2 * _FAR)
        )
        return np.asarray((far - near).clip(0) / _FAR / accumulation)

    def remade_over(self, columns: Columns) -> np.ndarray:
        """The bytes by which an update enlarges the tensors that it keeps."""
        nodes = [growth.size for growth in self.trace.growth if growth.remade]
        return np.asarray(Expressions(self.trace.nodes, nodes).over(columns).sum(0) if nodes else 0 * columns["batch"])

    @cached_property
    def _training(self) -> PeakEstimate:
        return PeakEstimate(self, [self.step(StepKind.SETUP)], self.warm_up())

    @cached_property
    def _evaluation(self) -> PeakEstimate:
        batches = [self.step(StepKind.FIRST_EVALUATION), self.step(StepKind.NEXT_EVALUATION)]
        return PeakEstimate(self, [self.step(StepKind.SETUP), *self.warm_up()], batches)
