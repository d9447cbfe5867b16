"""The batches of a run, of its evaluation and of other orders, as rows of one table of shapes."""

from dataclasses import dataclass, replace

import numpy as np

from oomcheck.analysis.replay.sequence import RunPosition, Stage
from oomcheck.data import Batches, Candidates
from oomcheck.trace.evaluate import Columns


@dataclass(frozen=True, eq=False)
class BatchRows:
    """The batches that one data set gives."""

    rows: np.ndarray
    worst_rows: np.ndarray
    """The heaviest batches that another order could make."""
    batches: Batches | None
    worst: Candidates | None


@dataclass(frozen=True, eq=False)
class BatchTable:
    shapes: Columns
    """Each distinct shape, once."""
    training: BatchRows
    evaluation: BatchRows | None
    ranks: int
    epoch: np.ndarray
    """The epoch of each step of a rank. `step` has each one's number within that epoch."""
    step: np.ndarray
    run_steps: int
    """The steps of the whole run, which are more than `step` holds when the run is too long to list."""
    assumptions: tuple[str, ...]
    accumulation: int
    evaluate_every: int | None
    """The training steps between evaluations. None means after each epoch."""
    endless: bool
    """Whether nothing says when the run ends."""

    def rows_of(self, rank: int) -> np.ndarray:
        return self.training.rows[rank :: self.ranks]

    def lasting(self, steps: int) -> "BatchTable":
        """The table of a run without data, with its one batch repeated for so many steps."""
        training = replace(self.training, rows=np.full(steps, self.training.rows[0]))
        return replace(self, training=training, epoch=np.ones(steps, int), step=np.arange(steps) + 1, run_steps=steps)

    def locate(self, where: RunPosition) -> tuple[int | None, int | None]:
        """The epoch and the step within it."""
        if where.kind is Stage.SETUP:
            return 0, 0
        if where.position is None:
            return None, None
        return int(self.epoch[where.position]), int(self.step[where.position])

    def sample_ids(self, where: RunPosition) -> list[str]:
        source = {Stage.TRAINING: self.training, Stage.EVALUATION: self.evaluation}.get(where.kind)
        if source is None or source.batches is None:
            return []
        if where.position is None:
            return source.worst.sample_ids(where.batch) if source.worst and where.batch >= 0 else []
        row = where.batch if where.kind is Stage.EVALUATION else where.position * self.ranks + where.rank
        return source.batches.sample_ids(row)
