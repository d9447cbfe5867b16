"""A script's run: its traced steps in order, with the stretches between them filled in from its loaders' shapes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from oomcheck.analysis.replay.sequence import RunPosition, RunStep, Stage, StepSequence
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.analysis.schedule.planner import EVENT_BUDGET
from oomcheck.analysis.schedule.run import ScheduledRun
from oomcheck.analysis.schedule.script_steps import StandIns, StepTrace
from oomcheck.analysis.schedule.script_walk import Walk
from oomcheck.analysis.schedule.step_choice import partly_replayed
from oomcheck.trace.evaluate import Columns, as_columns, shape_at
from oomcheck.trace.script import NONE, ScriptTrace, Skip
from oomcheck.trace.symbols import BATCH, SKIPPED, Shape


class ScriptRun(ScheduledRun):
    def __init__(
        self,
        script: ScriptTrace,
        steps: Sequence[StepTrace],
        tables: Sequence[Columns],
        listed: Sequence[int],
        scratch: Scratch,
        rooms: Sequence[int],
    ) -> None:
        """`tables` holds the shapes of each survey, of which the first `listed` rows are the epoch's own."""
        self.traces, self.endless, self._scratch = steps, script.endless, scratch
        self._script, self._steps, self._tables, self._listed = script, steps, tables, listed
        self.stand_ins = StandIns(steps, tables)
        self._walk = Walk(script, steps, tables, listed, self.stand_ins, scratch, rooms)
        for entry in range(len(script.timeline)):
            self._walk.visit(entry, 0, EVENT_BUDGET // 2)
        self.steps = self._walk.position
        self._walk.sequence.steps += [each for step in self._templates() for each in self._at_worst(step)]

    @property
    def sequences(self) -> list[StepSequence]:
        return [self._walk.sequence]

    def _templates(self) -> list[StepTrace]:
        """One step of each group, from the last stretch that has one."""
        return list(
            {
                step.about.group: step for step in self._steps if step.about.is_template and step.about.group != NONE
            }.values()
        )

    def _worst_rows(self, step: StepTrace) -> range:
        survey = step.about.survey
        return range(0) if survey == NONE else range(self._listed[survey], len(self._tables[survey][BATCH]))

    def _at_worst(self, step: StepTrace) -> list[RunStep]:
        """The step at the worst batch that another order could make, if there is one."""
        survey, rows = step.about.survey, np.array(self._worst_rows(step))
        if not len(rows):
            return []
        row = int(rows[self.stand_ins.peaks(step, survey, rows, {}, self._scratch).argmax()])
        return [
            _in_another_order(
                *self.stand_ins.of(step, survey, row, in_place=False), shape_at(self._tables[survey], row)
            )
        ]

    @cached_property
    def other_orders(self) -> StepSequence | None:
        """The traced steps alone.

        One of each group gets the worst batch, and so does each rare step that can take it.
        """
        if not any(map(self._worst_rows, self._steps)):
            return None
        steps, templates = self._steps, self._templates()
        worst = {at for at, step in enumerate(steps) if step in templates}
        for at, step in enumerate(steps):
            # No order has the worst batch twice in a row.
            if step.about.group == NONE and not step.about.exact and worst.isdisjoint((at - 1, at + 1)):
                worst.add(at)
        sequence = StepSequence(0, self._walk.sequence.steps[:1])
        for at, step in enumerate(steps[1:], 1):
            chosen = self._at_worst(step) if at in worst else []
            own = self._walk.own_places[at]
            sequence.steps += chosen or [own._replace(where=own.where._replace(position=None, batch=-1), leaked=0)]
        return sequence

    def locate(self, where: RunPosition) -> tuple[int | None, int | None]:
        if where.kind is Stage.SETUP:
            return 0, 0
        return (None, None) if where.position is None else self._walk.places.get(where.position, (1, 0))

    @cached_property
    def highest_peak(self) -> float:
        shapes: dict[StepTrace, list[Shape]] = defaultdict(list)
        for step in self._walk.sequence.steps:
            assert isinstance(step.prepared.traced, StepTrace)
            shapes[step.prepared.traced].append({SKIPPED: 0, **step.shape})
        peaks = (
            traced.peaks_over(as_columns(own), self._scratch, elastic=False).max() for traced, own in shapes.items()
        )
        return float(max(peaks)) + self._walk.most_leaked

    @property
    def growth_per_update(self) -> float:
        leaks = (
            skip.leak / max(self._walk.updates_in(skip), 1)
            for skip in self._script.timeline
            if isinstance(skip, Skip) and self._walk.steps_in(skip)
        )
        return max(leaks, default=0)

    @property
    def total_growth(self) -> float:
        return self._walk.most_leaked

    def leaked_and_peak(self, where: RunPosition) -> tuple[float, float]:
        peak = max(step.about.peak for step in self._steps)
        return self._walk.leaked_before.get(where.position or 0, 0), peak

    def assumptions(self, reported: StepSequence) -> Iterator[str]:
        if self._walk.left_out_shapes:
            yield partly_replayed(reported.training_steps, self.steps)
        if self.stand_ins.rounded:
            yield (
                "Each shape of batch needs its own trace, so the heaviest batches were traced as they are and the "
                "others were rounded up. Reserved memory is less exact for it."
            )
        if self.endless:
            yield (
                "The loop has no end that could be seen, so it was left once nothing changed. Code after "
                "it was not run."
            )


def _in_another_order(step: StepTrace, shape: Shape, own: Shape) -> RunStep:
    return RunStep(step.program, shape, RunPosition(Stage.TRAINING if step.trains else Stage.EVALUATION, own))
