"""Lays the programs of a steady job over a table of batches, in the order in which its loop would run them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oomcheck.analysis.replay.sequence import RunPosition, RunStep, Stage
from oomcheck.analysis.schedule.batch_peaks import BatchPeaks
from oomcheck.analysis.schedule.batch_table import BatchTable
from oomcheck.analysis.schedule.new_lengths import LengthsMet, steps_at_new_lengths
from oomcheck.analysis.schedule.planner import EVENT_BUDGET, STEP_COST, spaced
from oomcheck.analysis.schedule.timeline import Timeline
from oomcheck.analysis.schedule.trace_coverage import Coverage
from oomcheck.trace.evaluate import Columns, shape_at, take
from oomcheck.trace.schedule import TRAINING_KINDS, StepKind
from oomcheck.trace.script import NONE
from oomcheck.trace.symbols import KEPT_ROWS

WORST_BATCHES = 3
_KINDS = (
    StepKind.SETUP,
    *TRAINING_KINDS,
    StepKind.FIRST_EVALUATION,
    StepKind.NEXT_EVALUATION,
    StepKind.END_OF_EVALUATION,
)
_SETUP, _FIRST, _MIDDLE, _UPDATE, _FIRST_EVALUATION, _NEXT_EVALUATION, _END_OF_EVALUATION = range(len(_KINDS))


@dataclass(frozen=True, eq=False)
class SteadyLoop:
    """Builds the timelines of a steady job.

    A part of a run is held as columns: each step's `kind`, its `row` of the table, and a `position` and `batch`.
    """

    table: BatchTable
    coverage: Coverage
    peaks: BatchPeaks

    def timeline(self, rank: int) -> Timeline:
        """The run on one rank, and after it the worst batches of other orders."""
        rows, updates = self.table.rows_of(rank), self.table.step % self.table.accumulation == 0
        updates[-1] |= not updates.any()
        own = _joined([self._training(rows, updates, np.arange(len(rows))), *self._evaluations(updates)])
        own = take(own, np.argsort(own["position"], kind="stable"))
        return self._timeline(rank, [own, *self._worst_batches(), *self._worst_evaluation()])

    def worst_first(self) -> Timeline:
        """A short run that meets the worst possible batches at its start."""
        row = self._runner_up
        count = min(self.coverage.traced_at(row).trace.warm_up, self.table.run_steps - 1)
        return self._timeline(0, [self._training(np.full(count, row), True, NONE), *self._worst_batches()])

    @functools.cached_property
    def _events(self) -> np.ndarray:
        """The number of events in each kind of step."""
        trace = self.coverage.traces[0].trace
        return np.array([len(trace.program(kind, trace.warm_up).events) if trace.has(kind) else 0 for kind in _KINDS])

    def _training(self, rows: np.ndarray, updates: np.ndarray | bool, position: np.ndarray | int) -> Columns:
        return _part(kind=np.where(updates, _UPDATE, _MIDDLE), row=rows, position=position, batch=NONE)

    def _evaluation(self, batches: np.ndarray, position: int) -> Columns:
        """The steps of one evaluation. `batches` index its own batches and, after those, its worst possible ones."""
        assert self.table.evaluation
        kinds = np.r_[_FIRST_EVALUATION, np.full(len(batches) - 1, _NEXT_EVALUATION), _END_OF_EVALUATION]
        rows, batches = np.r_[self.table.evaluation.rows, self.table.evaluation.worst_rows], np.r_[batches, batches[-1]]
        return _part(kind=kinds, row=rows[batches], position=position, batch=batches)

    def _evaluations(self, updates: np.ndarray) -> list[Columns]:
        """The evaluations to replay: as many as a third of the budget pays for, and the last that finds gradients.

        The others only repeat those.
        """
        if self.table.evaluation is None:
            return []
        every, batches = self.table.evaluate_every, np.arange(len(self.table.evaluation.rows))
        after = (
            np.arange(every - 1, len(updates), every) if every else np.flatnonzero(np.diff(self.table.epoch, append=0))
        )
        events = len(batches) * (self._events[_NEXT_EVALUATION] + STEP_COST)
        kept = {*spaced(after, max(EVENT_BUDGET // 3 // events, 2)), *after[~updates[after]][-1:]}
        one, positions = self._evaluation(batches, NONE), sorted(kept) or [len(updates) - 1]
        repeated = {name: np.tile(column, len(positions)) for name, column in one.items()}
        return [{**repeated, "position": np.repeat(positions, len(one["kind"]))}]

    @functools.cached_property
    def _runner_up(self) -> int:
        """The row of the first epoch's second heaviest batch.

        It runs before each worst batch, whose step frees what it leaves. The heaviest would not do: it holds the same
        long samples as the worst batch, and no order has them twice in a row.
        """
        rows = self.table.training.rows[: int((self.table.epoch == 1).sum()) * self.table.ranks]
        return int(rows[np.argsort(self.peaks.training[rows], kind="stable")[-2:][0]])

    def _worst_batches(self) -> list[Columns]:
        """The steps of the heaviest batches of other orders, each after a step with the runner-up."""
        rows, parts = self.table.training.worst_rows, []
        for index in np.argsort(-self.peaks.training[rows], kind="stable")[:WORST_BATCHES]:
            if self.table.run_steps > 1:
                parts.append(self._training(np.array([self._runner_up]), self.table.accumulation == 1, NONE))
            parts.append(_part(kind=_UPDATE, row=rows[[index]], position=NONE, batch=index))
        return parts

    def _worst_evaluation(self) -> list[Columns]:
        if self.table.evaluation is None or not len(self.table.evaluation.worst_rows):
            return []
        count = len(self.table.evaluation.rows)
        worst = count + np.argsort(-self.peaks.evaluation[count:], kind="stable")[:WORST_BATCHES]
        return [self._evaluation(np.r_[max(count - 2, 0), worst], NONE)]

    def _timeline(self, rank: int, parts: list[Columns]) -> Timeline:
        """The timeline of the set-up followed by these parts."""
        steps = _joined(parts)
        steps = _joined([_part(kind=_SETUP, row=steps["row"][:1], position=NONE, batch=0), steps])
        steps = _accumulating(steps) if self.table.accumulation > 1 else steps
        kinds, rows = steps["kind"], steps["row"]
        warm_up = max(traced.trace.warm_up for traced in self.coverage.traces)
        time = np.minimum(_count_before(kinds == _UPDATE), warm_up)
        has_gradients = _count_before(kinds == _FIRST) > _count_before(kinds == _UPDATE)
        evaluates, continues_evaluation = kinds >= _FIRST_EVALUATION, kinds > _FIRST_EVALUATION
        lasting_changes = time + _count_before(self._meets_new_length(rows))
        peaks = np.where(kinds == _SETUP, 0, self.peaks.training[rows])
        peaks[evaluates] = self.peaks.evaluation[steps["batch"][evaluates]]
        return Timeline(
            rank,
            kinds=(time * 2 + has_gradients) * len(_KINDS) + kinds,
            shapes=rows,
            states=np.where(kinds == _SETUP, NONE, (lasting_changes * 2 + has_gradients) * 2 + continues_evaluation),
            trains=(kinds != _SETUP) & ~evaluates,
            events=self._events[kinds],
            peaks=peaks,
            own=1 + int((steps["position"] != NONE).sum()),
            lead=0,
            steps_at=functools.partial(self._steps_at, rank, {**steps, "time": time}),
        )

    def _meets_new_length(self, rows: np.ndarray) -> np.ndarray:
        """For each step, whether the model may keep more after it than ever."""
        meets = np.zeros(len(rows), bool)
        for at in {traced.trace.renewal.at for traced in self.coverage.traces if traced.trace.renewal}:
            meets[steps_at_new_lengths(at, self.table.shapes, rows)] = True
        return meets

    def _steps_at(self, rank: int, steps: Columns, indices: Sequence[int]) -> list[RunStep]:
        lengths, made = LengthsMet(shape_at(self.table.shapes, steps["row"][0])), []
        columns = (steps[name][indices].tolist() for name in ("kind", "row", "position", "batch", "time"))
        for number, row, position, batch, time in zip(*columns, strict=True):
            kind, traced, shape = _KINDS[number], self.coverage.traced_at(row), shape_at(self.coverage.shapes, row)
            stage = Stage.TRAINING if kind in TRAINING_KINDS else Stage.EVALUATION if number else Stage.SETUP
            if stage is Stage.EVALUATION:
                assert self.table.evaluation
                if KEPT_ROWS in traced.sizes.expressions.symbols.values():
                    shape |= shape_at(self.peaks.kept, batch)
                batch = max(batch - len(self.table.evaluation.rows), NONE) if position == NONE else batch
            own = shape_at(self.table.shapes, row)
            where = RunPosition(stage, own, rank, None if position == NONE else position, batch)
            made.append(RunStep(lengths.program(traced, kind, time, own), shape, where))
        return made


def _part(**columns: np.ndarray | int) -> Columns:
    return dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True))


def _joined(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _count_before(happens: np.ndarray) -> np.ndarray:
    return np.asarray(np.cumsum(happens) - happens)


def _accumulating(steps: Columns) -> Columns:
    """Makes the first batch of each update start the gradients. One that also ends it runs twice, for the traced
    update adds to gradients that exist.
    """
    training = np.flatnonzero(np.isin(steps["kind"], (_MIDDLE, _UPDATE)))
    first = training[np.r_[True, steps["kind"][training[:-1]] == _UPDATE]]
    copies = np.ones(len(steps["kind"]), np.int64)
    copies[first[steps["kind"][first] == _UPDATE]] = 2
    steps = take(steps, np.repeat(np.arange(len(copies)), copies))
    steps["kind"][_count_before(copies)[first]] = _FIRST
    return steps
