"""Lays a steady job's steps over a table of batches: their ranks, their programs, and which to skip in a long run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.replay.prepared_trace import PreparedProgram
from oomcheck.analysis.replay.sequence import RunPosition, RunStep, Stage, StepSequence
from oomcheck.analysis.schedule.batch_peaks import BatchPeaks
from oomcheck.analysis.schedule.batch_table import BatchTable
from oomcheck.analysis.schedule.new_lengths import LengthsMet, steps_at_new_lengths
from oomcheck.analysis.schedule.step_choice import choose_steps, spaced
from oomcheck.analysis.schedule.trace_coverage import Coverage
from oomcheck.trace.evaluate import shape_at
from oomcheck.trace.schedule import StepKind, training_kind
from oomcheck.trace.symbols import KEPT_ROWS, Shape

EVENT_BUDGET = 3_000_000
"""The most allocations and frees that are replayed. A longer run is cut down to a third of this, and its evaluations
get another third."""
STEP_COST = 200
"""What going from one step to the next counts for, in events."""
FEWEST_STEPS = 32
STEPS_FOR_A_SHAPE = 48
"""The allocator settles within a few steps of one shape, so a run with few shapes needs few steps."""
MOST_RANKS = 8
WORST_BATCHES = 3
_FIRST_UPDATES = 4


@dataclass(frozen=True, eq=False)
class Planner:
    batch_table: BatchTable
    coverage: Coverage
    weights: BatchPeaks
    rooms: Sequence[int]

    def runs(self) -> list[StepSequence]:
        """The run on each rank that is worth a replay, and after it the worst batches of other orders."""
        return [self._run(rank) for rank in self.ranks()]

    def other_orders(self) -> StepSequence | None:
        """A short run that meets the worst possible batches at its start."""
        if not len(self.batch_table.training.worst_rows):
            return None
        row = self._runner_up()
        walk = _Walk(self, 0, row)
        for _ in range(min(self.coverage.traced_at(row).trace.warm_up, _FIRST_UPDATES, self.batch_table.run_steps - 1)):
            walk.train(row, None, update=True)
        self._add_worst(walk)
        return walk.sequence

    def ranks(self) -> list[int]:
        """The first to pass the card, the heaviest, and as many of the next heaviest as the budget allows."""
        table = self.batch_table.training.rows.reshape(-1, self.batch_table.ranks)
        peaks = self.weights.training[table]
        first_over = [
            int(np.argmax(peaks > room)) % self.batch_table.ranks for room in self.rooms if peaks.max() > room
        ]
        by_weight = np.argsort(-peaks.max(0), kind="stable")[:MOST_RANKS].tolist()
        count = max(EVENT_BUDGET // (len(table) * self._step_events()), 1)
        ranks = [*first_over[:1], *by_weight[:count]]
        return list({table[:, rank].tobytes(): rank for rank in sorted(ranks, reverse=True)}.values())[::-1]

    def _step_events(self) -> int:
        trace = self.coverage.traces[0].trace
        return len(trace.program(StepKind.UPDATE, trace.warm_up).events) + STEP_COST

    def _run(self, rank: int) -> StepSequence:
        rows = self.batch_table.rows_of(rank)
        updates = self.batch_table.step % self.batch_table.accumulation == 0
        updates[-1] |= not updates.any()
        rounds, whole = self._rounds(updates)
        allowance = max(EVENT_BUDGET // self._step_events(), FEWEST_STEPS)
        allowance = allowance if len(rows) <= allowance else max(allowance // 3, FEWEST_STEPS)
        allowance = min(allowance, STEPS_FOR_A_SHAPE * len(self.batch_table.shapes["batch"]))
        times = np.cumsum(updates) - updates
        chosen = self._chosen(rows, times, updates, allowance, [*rounds, *(position + 1 for position in rounds)])

        walk = _Walk(self, rank, rows[0])
        batches = self._evaluation_batches()
        for position in chosen:
            walk.time = int(times[position])
            walk.train(rows[position], position, update=updates[position])
            if position in rounds:
                walk.evaluate(batches, position)
        self._add_worst(walk)
        if (evaluation := self.batch_table.evaluation) and len(evaluation.worst_rows):
            count = len(evaluation.rows)
            worst = count + np.argsort(-self.weights.evaluation[count:], kind="stable")[:WORST_BATCHES]
            walk.evaluate([max(count - 2, 0), *worst.tolist()], None)
        walk.sequence.training_steps = len(chosen)
        walk.sequence.whole_evaluation = whole and len(batches) == (len(evaluation.rows) if evaluation else 0)
        return walk.sequence

    def _chosen(
        self, rows: np.ndarray, times: np.ndarray, updates: np.ndarray, allowance: int, required: list[int]
    ) -> list[int]:
        """The steps that are replayed."""
        traces = [traced.trace for traced in self.coverage.traces]
        first = np.flatnonzero(updates & (times <= max(trace.warm_up for trace in traces)))
        required = [*required, *(first - 1), *first, *(first + 1)]
        for at in {trace.renewal.at for trace in traces if trace.renewal}:
            new = steps_at_new_lengths(at, self.batch_table.shapes, rows)
            required += [*new, *(new - 1)]
        return cast(list[int], choose_steps(self.weights.training[rows], allowance, self.rooms, required).tolist())

    def _evaluation_allowance(self) -> int:
        events = len(self.coverage.traces[0].trace.program(StepKind.NEXT_EVALUATION).events)
        allowance = max(EVENT_BUDGET // 3 // (events + STEP_COST), 2 * FEWEST_STEPS)
        return min(allowance, 2 * STEPS_FOR_A_SHAPE * len(self.batch_table.shapes["batch"]))

    def _evaluation_batches(self) -> list[int]:
        if self.batch_table.evaluation is None:
            return []
        peaks = self.weights.evaluation[: len(self.batch_table.evaluation.rows)]
        return cast(list[int], choose_steps(peaks, self._evaluation_allowance() // 2, self.rooms).tolist())

    def _rounds(self, updates: np.ndarray) -> tuple[set[int], bool]:
        """The steps after which an evaluation is replayed, and whether those are all that the run has."""
        if self.batch_table.evaluation is None:
            return set(), True
        every, last = self.batch_table.evaluate_every, len(updates) - 1
        rounds = (
            np.arange(every - 1, last + 1, every)
            if every
            else np.flatnonzero(np.diff(self.batch_table.epoch, append=0))
        )
        count = self._evaluation_allowance() // len(self._evaluation_batches())
        with_gradients = rounds[~updates[rounds]][-1:]
        chosen = {*spaced(rounds, max(count, 2)).tolist(), *with_gradients.tolist()}
        return chosen or {last}, len(chosen) == len(rounds)

    def _runner_up(self) -> int:
        """The row of the first epoch's second heaviest batch.

        It runs before each worst batch, whose step frees what it leaves. The heaviest would not do: it holds the same
        long samples as the worst batch, and no order has them twice in a row.
        """
        rows = self.batch_table.training.rows[: int((self.batch_table.epoch == 1).sum()) * self.batch_table.ranks]
        return int(rows[np.argsort(self.weights.training[rows], kind="stable")[-2:][0]])

    def _add_worst(self, walk: "_Walk") -> None:
        rows = self.batch_table.training.worst_rows
        worst = np.argsort(-self.weights.training[rows], kind="stable")[:WORST_BATCHES].tolist()
        for index in worst:
            if self.batch_table.run_steps > 1:
                walk.train(self._runner_up(), None, update=self.batch_table.accumulation == 1)
            walk.train(rows[index], None, update=True, batch=index)


class _Walk:
    """Picks the program for each step from what came before it."""

    def __init__(self, planner: Planner, rank: int, first_row: int) -> None:
        self._planner, self._coverage, self._rank = planner, planner.coverage, rank
        self._accumulates = planner.batch_table.accumulation > 1
        self._fresh = True
        self.time = 0
        """The updates that are done."""
        self.sequence = StepSequence(rank)
        traced, shape = self._coverage.traced_at(first_row), shape_at(self._coverage.shapes, first_row)
        where = RunPosition(Stage.SETUP, shape_at(planner.batch_table.shapes, first_row), rank)
        self.sequence.steps.append(RunStep(traced.step(StepKind.SETUP), shape, where))
        self._lengths = LengthsMet(where.shape)

    def _program(self, traced: EstimatedTrace, kind: StepKind, own: Shape) -> PreparedProgram:
        trace, usual = traced.trace, traced.step(kind, self.time)
        settled = usual is traced.step(kind, trace.warm_up)
        step = self._lengths.step_for(trace.renewal, kind, own) if trace.renewal and settled else None
        return traced.prepared(trace.programs[step.program]) if step else usual

    def _shape(self, row: int) -> dict[str, int]:
        return shape_at(self._coverage.shapes, row)

    def train(self, row: int, position: int | None, *, update: bool, batch: int = -1) -> None:
        if update and self._fresh and self._accumulates:  # the update's program adds to gradients that exist
            self.train(row, position, update=False, batch=batch)
        traced = self._coverage.traced_at(row)
        where = RunPosition(
            Stage.TRAINING, shape_at(self._planner.batch_table.shapes, row), self._rank, position, batch
        )
        prepared = self._program(traced, training_kind(fresh=self._fresh, update=update), where.shape)
        self.sequence.steps.append(RunStep(prepared, self._shape(row), where))
        self.time, self._fresh = self.time + bool(update), update

    def evaluate(self, batches: Sequence[int], position: int | None) -> None:
        """`batches` count through the evaluation's own and on into its worst possible ones."""
        batch_table, kept = self._planner.batch_table, self._planner.weights.kept
        assert batch_table.evaluation
        rows, count = (
            np.concatenate([batch_table.evaluation.rows, batch_table.evaluation.worst_rows]),
            len(batch_table.evaluation.rows),
        )
        kinds = [
            StepKind.FIRST_EVALUATION,
            *[StepKind.NEXT_EVALUATION] * (len(batches) - 1),
            StepKind.END_OF_EVALUATION,
        ]
        for batch, kind in zip([*batches, batches[-1]], kinds, strict=True):
            row = rows[batch]
            traced, shape = self._coverage.traced_at(row), self._shape(row)
            if KEPT_ROWS in traced.sizes.expressions.symbols.values():
                shape |= shape_at(kept, batch)
            number = batch if position is not None else max(batch - count, -1)
            where = RunPosition(Stage.EVALUATION, shape_at(batch_table.shapes, row), self._rank, position, number)
            prepared = self._program(traced, kind, where.shape)
            self.sequence.steps.append(RunStep(prepared, shape, where))
