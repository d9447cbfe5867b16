"""The run of a steady config, whose batches are known before it is traced and whose last update stands for the rest."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.replay.sequence import RunPosition, StepSequence
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.analysis.schedule.batch_peaks import BatchPeaks, estimate_peaks
from oomcheck.analysis.schedule.batch_table import BatchTable
from oomcheck.analysis.schedule.planner import EVENT_BUDGET, STEP_COST, plan
from oomcheck.analysis.schedule.run import ScheduledRun
from oomcheck.analysis.schedule.steady_timeline import SteadyLoop
from oomcheck.analysis.schedule.timeline import Timeline
from oomcheck.analysis.schedule.trace_coverage import Coverage, cover
from oomcheck.trace.schedule import StepKind
from oomcheck.trace.symbols import Shape

_MOST_RANKS = 8


class TableRun(ScheduledRun):
    def __init__(
        self,
        table: BatchTable,
        trace_at: Callable[[Shape], EstimatedTrace],
        scratch: Scratch,
        rooms_of_card: Callable[[], Sequence[int]],
        coverage: Coverage | None = None,
    ) -> None:
        """`rooms_of_card` is called once the traces are made, since they may lower the rooms."""
        self.coverage = coverage or cover(table.shapes, trace_at)
        self.rooms = rooms_of_card()
        self.peaks = estimate_peaks(table, self.coverage, scratch)
        self.table = table
        self.traces, self.steps, self.endless = self.coverage.traces, self.table.run_steps, table.endless
        self._loop = SteadyLoop(self.table, self.coverage, self.peaks)

    @property
    def timelines(self) -> list[Timeline]:
        return [self._loop.timeline(rank) for rank in self.ranks]

    @cached_property
    def ranks(self) -> list[int]:
        """The ranks to replay: the first to overflow, the heaviest, and as many of the next as the budget allows."""
        rows, trace = self.table.training.rows.reshape(-1, self.table.ranks), self.traces[0].trace
        peaks = self.peaks.training[rows]
        first_over = [int(np.argmax(peaks > room)) % self.table.ranks for room in self.rooms if peaks.max() > room]
        by_weight = np.argsort(-peaks.max(0), kind="stable")[:_MOST_RANKS].tolist()
        events = len(rows) * (len(trace.program(StepKind.UPDATE, trace.warm_up).events) + STEP_COST)
        ranks = [*first_over[:1], *by_weight[: max(EVENT_BUDGET // events, 1)]]
        return list({rows[:, rank].tobytes(): rank for rank in sorted(ranks, reverse=True)}.values())[::-1]

    @cached_property
    def other_orders(self) -> StepSequence | None:
        return plan(self._loop.worst_first(), self.rooms) if len(self.table.training.worst_rows) else None

    def locate(self, where: RunPosition) -> tuple[int | None, int | None]:
        return self.table.locate(where)

    def sample_ids(self, where: RunPosition) -> list[str]:
        return self.table.sample_ids(where)

    @property
    def heaviest_row(self) -> int:
        """The training batch that peaks highest, in any order."""
        rows = np.concatenate([self.table.training.rows, self.table.training.worst_rows])
        return int(rows[self.peaks.training[rows].argmax()])

    @property
    def highest_peak(self) -> float:
        return highest_peak(self.table, self.peaks)

    def assumptions(self, reported: StepSequence) -> Iterator[str]:
        table = self.table
        yield from table.assumptions
        yield from super().assumptions(reported)
        if len(self.sequences) < table.ranks and len(table.shapes["batch"]) > 2:
            ranks = ", ".join(str(sequence.rank) for sequence in self.sequences)
            checked = f"The batches of all {table.ranks:,} ranks were checked"
            yield f"{checked}, and the heaviest ranks ({ranks}) were replayed."
        if self.coverage.rounded.any():
            yield (
                f"Each value of {', '.join(self.coverage.rounded_symbols)} needs its own trace, so the heaviest "
                "batches were traced as they are and the others were rounded up. Reserved memory is less exact for it."
            )


def highest_peak(table: BatchTable, peaks: BatchPeaks) -> float:
    training = peaks.training[np.concatenate([table.training.rows, table.training.worst_rows])]
    return float(max(training.max(), peaks.evaluation.max(initial=0)))
