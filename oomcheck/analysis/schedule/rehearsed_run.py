"""The run of a config that is not steady: a script's run, whose batches come from a table."""

from collections.abc import Iterator, Sequence

import numpy as np

from oomcheck.analysis.replay.sequence import RunPosition, Stage, StepSequence
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.analysis.schedule.script_run import ScriptRun
from oomcheck.analysis.schedule.script_steps import steps_of
from oomcheck.analysis.schedule.steady_timeline import WORST_BATCHES
from oomcheck.analysis.schedule.table_run import TableRun
from oomcheck.trace.evaluate import shape_at
from oomcheck.trace.format import Trace
from oomcheck.trace.listed_run import ListedRun
from oomcheck.trace.schedule import HORIZON
from oomcheck.trace.symbols import BATCH, Shape, dims_of


def listed_run(start: TableRun) -> ListedRun:
    """The batches of the rank that is heaviest in the job's first updates, as `start` lays those over the run."""
    table = start.table
    rows, steps = table.rows_of(start.ranks[0]), HORIZON if table.endless else table.run_steps
    epochs = np.split(rows, np.flatnonzero(np.diff(table.epoch)) + 1)
    # A jump may pass over a whole epoch, and no other rank is rehearsed.
    unseen = table.training.rows if table.ranks > 1 or len(epochs) > 1 else rows[:0]
    worst = _heaviest(np.concatenate([table.training.worst_rows, unseen]), start.peaks.training)
    is_uniform, evaluation = len(epochs) == 1 and not np.ptp(rows), table.evaluation
    return ListedRun(
        shapes={name: column.tolist() for name, column in table.shapes.items()},
        epochs=[rows[:1].tolist()] if is_uniform else [each.tolist() for each in epochs],
        steps=steps,
        worst=worst,
        evaluation=evaluation.rows.tolist() if evaluation else [],
        worst_of_evaluation=_heaviest(evaluation.worst_rows, start.peaks.training) if evaluation else [],
        accumulation=min(table.accumulation, steps if is_uniform else max(map(len, epochs))),
        evaluate_every=table.evaluate_every and min(table.evaluate_every, steps),
        endless=table.endless,
    )


def _heaviest(rows: np.ndarray, peaks: np.ndarray) -> list[int]:
    return sorted(np.unique(rows).tolist(), key=lambda row: -peaks[row])[:WORST_BATCHES]


class RehearsedRun(ScriptRun):
    def __init__(self, start: TableRun, whole: Trace, scratch: Scratch, rooms: Sequence[int]) -> None:
        assert whole.script
        self._table, self._rank = start.table, start.ranks[0]
        first = shape_at(start.table.shapes, start.table.training.rows[0])
        self._dims = {dim: first[dim] for dim in dims_of(first)}
        super().__init__(whole.script, steps_of(whole), {}, scratch, rooms)

    def _where(self, kind: Stage, batch: Shape, position: int | None) -> RunPosition:
        """A step's place in the run, with the fixed dims added, since a step knows only those that vary."""
        return RunPosition(kind, {BATCH: batch[BATCH], **self._dims, **batch}, self._rank, position)

    def sample_ids(self, where: RunPosition) -> list[str]:
        if where.kind is not Stage.TRAINING:
            return []
        if where.position is None:
            return self._table.sample_ids(where._replace(batch=self._place_among_worst(where.shape)))
        return self._table.sample_ids(where) if where.position < len(self._table.step) else []

    def _place_among_worst(self, shape: Shape) -> int:
        """The index of the worst possible batch with this shape, or -1."""
        shapes = (shape_at(self._table.shapes, row) for row in self._table.training.worst_rows)
        return next((at for at, each in enumerate(shapes) if shape.items() <= each.items()), -1)

    def assumptions(self, reported: StepSequence) -> Iterator[str]:
        yield from self._table.assumptions
        yield "The job changes from step to step, so its run was rehearsed as a script's is."
        if self._table.ranks > 1 and len(self._table.shapes[BATCH]) > 2:
            yield f"Rank {self._rank} was rehearsed, and given the heaviest batches of the others too."
        yield from super().assumptions(reported)
