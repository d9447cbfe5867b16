"""The run of a steady config, whose batches are known before it is traced and whose last update stands for the rest."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.replay.sequence import RunPosition, StepSequence
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.analysis.schedule.batch_peaks import BatchPeaks, estimate_peaks
from oomcheck.analysis.schedule.batch_table import BatchTable
from oomcheck.analysis.schedule.planner import Planner
from oomcheck.analysis.schedule.run import ScheduledRun
from oomcheck.analysis.schedule.step_choice import partly_replayed
from oomcheck.analysis.schedule.trace_coverage import Coverage, cover
from oomcheck.trace.symbols import Shape


class TableRun(ScheduledRun):
    def __init__(
        self,
        table: BatchTable,
        trace_at: Callable[[Shape], EstimatedTrace],
        scratch: Scratch,
        rooms_of_card: Callable[[], Sequence[int]],
        coverage: Coverage | None = None,
    ) -> None:
        """The rooms are what the job may take, without the margin and with it. A trace may lower them."""
        self.coverage = coverage or cover(table.shapes, trace_at)
        rooms = rooms_of_card()
        self.peaks = estimate_peaks(table, self.coverage, scratch)
        self.table = table
        self.traces, self.steps, self.endless = self.coverage.traces, self.table.run_steps, table.endless
        self._planner = Planner(self.table, self.coverage, self.peaks, rooms)

    @cached_property
    def sequences(self) -> list[StepSequence]:
        return self._planner.runs()

    @cached_property
    def other_orders(self) -> StepSequence | None:
        return self._planner.other_orders()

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

    @property
    def heaviest_rank(self) -> int:
        return self._planner.ranks()[0]

    def assumptions(self, reported: StepSequence) -> Iterator[str]:
        table = self.table
        yield from table.assumptions
        if reported.training_steps < len(table.step) and not self.endless:
            yield partly_replayed(reported.training_steps, len(table.step))
        if not reported.whole_evaluation:
            yield (
                "Every evaluation batch was checked against the capacity, but only the first, the heaviest and some "
                "others were replayed."
            )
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
