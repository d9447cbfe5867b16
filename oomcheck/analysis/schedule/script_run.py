"""A script's run: the steps that were rehearsed, in order, at the shapes that are asked about."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from oomcheck.analysis.replay.sequence import RunPosition, RunStep, Stage, StepSequence
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.analysis.schedule.planner import EVENT_BUDGET, STEP_COST, leading_to, spaced
from oomcheck.analysis.schedule.run import ScheduledRun
from oomcheck.analysis.schedule.script_steps import StepTrace
from oomcheck.analysis.schedule.timeline import Timeline
from oomcheck.trace.evaluate import Columns, as_columns, shape_at, take
from oomcheck.trace.script import NONE, RehearsedStep, ScriptTrace, Skip
from oomcheck.trace.symbols import BALLAST_COUNTS, BATCH, Shape, dims_of, weight

_RECORDS_OF_A_SKIP = 64
_LEAD = 2
"""A script's variables can hold a step's tensors through the next step and into the one after it."""


class ShapeTable(NamedTuple):
    """The shapes of a loader's batches. The first `listed` rows are an epoch's own."""

    shapes: Columns
    listed: int


def surveyed_tables(script: ScriptTrace) -> list[ShapeTable]:
    return [
        ShapeTable({name: np.array(column, np.int64) for name, column in each.shapes.items()}, each.listed)
        for each in script.surveys
    ]


class _Placed(NamedTuple):
    entry: RehearsedStep
    step: StepTrace
    shape: Shape
    """The shape that the step is replayed at."""
    batch: Shape
    """The shape of its batch, which differs from `shape` if the step holds at its own shapes alone."""


class ScriptRun(ScheduledRun):
    def __init__(
        self,
        script: ScriptTrace,
        steps: Sequence[StepTrace],
        changed: Mapping[int, ShapeTable],
        scratch: Scratch,
        rooms: Sequence[int],
    ) -> None:
        """`changed` holds the tables whose batches are not those that were rehearsed, by the number of their survey."""
        self.traces, self.endless, self.steps, self.leaks = steps, script.endless, script.training_steps, script.leaks
        tables = surveyed_tables(script)
        self._steps, self._changed, self._scratch, self.rooms = steps, changed, scratch, rooms
        self._tables = [changed.get(number, table) for number, table in enumerate(tables)]
        self._surveys = script.surveys
        self.beyond = False
        """Whether some batch is larger than any that was run, and its step holds at no other shape."""
        self._largest = _largest_by_survey(tables)
        self._worst: dict[int, _Placed] = {}
        """The steps that were run with the worst possible batch, by their place in the run."""
        self._run: list[_Placed] = []
        self._spare_events = EVENT_BUDGET
        self._lay_out(script.timeline)
        self._peaks = self._peaks_of(self._run)
        self._places = {each.entry.position: each.entry for each in self._run if each.step.trains}

    def _lay_out(self, timeline: Sequence[RehearsedStep | Skip]) -> None:
        """Fills `_run` and `_worst` from the rehearsed steps and the jumps between them."""
        latest: dict[tuple[bool, int], _Placed] = {}
        for index, entry in enumerate(timeline):
            if isinstance(entry, Skip):
                cycle = timeline[max(index - entry.entries, 1) : index]
                is_usual = self._only_piles_up(entry, cycle, timeline[index + 1 : index + 1 + len(cycle)])
                self._run += self._piling_up(entry, cycle) if is_usual else self._filled_in(entry, cycle)
                continue
            placed = self._place(entry)
            role = placed.step.trains, placed.step.about.change
            if entry.is_worst and entry.survey not in self._changed:
                self._worst[len(self._run)] = placed
                if role not in latest:
                    placed = self._place(entry, shape_at(self._tables[entry.survey].shapes, entry.batch))
                else:  # the run's own batch at this place was lighter still
                    twin = latest[role]
                    placed = twin._replace(entry=entry._replace(step=twin.entry.step, row=twin.entry.row))
            latest[role] = placed
            self._run.append(placed)

    def _only_piles_up(
        self, skip: Skip, cycle: Sequence[RehearsedStep | Skip], following: Sequence[RehearsedStep | Skip]
    ) -> bool:
        """Whether the cycle before a jump does what the one after it does, and leaves what each skipped one does."""
        if not (
            skip.piled and following and isinstance(cycle[0], RehearsedStep) and isinstance(following[0], RehearsedStep)
        ):
            return False
        left = following[0].held - cycle[0].held - skip.times * skip.piled
        return abs(left - skip.piled) < skip.piled / 100 and self._work(cycle) == self._work(following)

    def _work(self, cycle: Sequence[RehearsedStep | Skip]) -> list[int]:
        """How many tensors each step makes. Tensors with a note, such as ballast, are not counted."""
        programs = (self._steps[each.step].program.program for each in cycle if isinstance(each, RehearsedStep))
        return [sum(not tensor.note for tensor in program.tensors) for program in programs]

    def _place(self, entry: RehearsedStep, batch: Shape | None = None) -> _Placed:
        """A rehearsed step with the shape to replay it at: that of `batch`, of a changed table, or its own."""
        step = self._steps[entry.step]
        shape, table = step.shapes[entry.row], self._changed.get(entry.survey)
        if batch is None and table:
            batch = shape_at(table.shapes, entry.batch % table.listed)
        if batch is None:
            return _Placed(entry, step, shape, {name: shape[name] for name in (BATCH, *dims_of(shape))})
        if step.about.is_exact or (shape[BATCH] == 1 < batch[BATCH] and not step.holds_at({**shape, **batch})):
            largest = self._largest[entry.survey]
            self.beyond |= step.about.is_exact and any(size > largest.get(name, size) for name, size in batch.items())
            return _Placed(entry, step, shape, batch)
        return _Placed(entry, step, {**shape, **batch}, batch)

    def _filled_in(self, skip: Skip, cycle: Sequence[RehearsedStep | Skip]) -> Iterator[_Placed]:
        """The skipped steps whose batches set a record in a changed table.

        A jump lands on each batch that sets a record, but a changed table has records of its own.
        """
        table, entries = self._changed.get(skip.survey), [each for each in cycle if isinstance(each, RehearsedStep)]
        change = sum(self._steps[each.step].about.change for each in entries)
        if not table or len(entries) < len(cycle) or change:
            return
        rows = (skip.first_batch + np.arange(min(skip.times * skip.batches, table.listed))) % table.listed
        columns = [weight(take(table.shapes, rows)), *(column[rows] for column in table.shapes.values())]
        records = [np.flatnonzero(each >= np.maximum.accumulate(np.r_[0, each[:-1] + 1])) for each in columns]
        length = sum(self._steps[each.step].trains for each in entries)
        for repeat in np.unique(np.concatenate([spaced(each, _RECORDS_OF_A_SKIP) for each in records]) // skip.batches):
            position, batch = skip.position + int(repeat) * length, skip.first_batch + int(repeat) * skip.batches
            for entry in entries:
                is_fed = entry.survey == skip.survey
                yield self._place(entry._replace(position=position, batch=batch if is_fed else entry.batch))
                position, batch = position + self._steps[entry.step].trains, batch + is_fed

    def _piling_up(self, skip: Skip, cycle: Sequence[RehearsedStep | Skip]) -> list[_Placed]:
        """The skipped steps in place of their ballast, while the budget lasts, so that the right one fails."""
        placed = self._run[-len(cycle) :]
        events = skip.times * sum(len(each.step.program.events) + STEP_COST for each in placed)
        if events > self._spare_events or not all(isinstance(each, RehearsedStep) for each in cycle):
            return []
        self._spare_events -= events
        self._run[-1] = placed[-1] = placed[-1]._replace(shape={**placed[-1].shape, BALLAST_COUNTS: 0})
        trained = sum(each.step.trains for each in placed)

        def later(entry: RehearsedStep, repeats: int) -> RehearsedStep:
            more = {"position": trained, "batch": skip.batches, "held": skip.piled, "piled": skip.piled}
            return entry._replace(**{name: getattr(entry, name) + repeats * each for name, each in more.items()})

        return [each._replace(entry=later(each.entry, count + 1)) for count in range(skip.times) for each in placed]

    def _peaks_of(self, run: Sequence[_Placed]) -> np.ndarray:
        peaks, by_step = np.array([each.entry.held for each in run], float), defaultdict(list)
        for index, each in enumerate(run):
            by_step[each.step].append(index)
        for step, indices in by_step.items():
            peaks[indices] += step.peaks_over(
                as_columns([run[at].shape for at in indices]), self._scratch, elastic=False
            )
        return peaks

    def scaled_peak(self, surveys: Collection[int], factor: float) -> float:
        """The peak of the steps that take these surveys' batches, if their own tensors were so many times as large."""
        steps = zip((each.entry for each in self._run), self._peaks.tolist(), strict=True)
        return max(
            (each.held + factor * (peak - each.held) for each, peak in steps if each.survey in surveys), default=0
        )

    @cached_property
    def timelines(self) -> list[Timeline]:
        run = self._run
        timeline = Timeline(
            0,
            kinds=_numbered(each.step for each in run),
            shapes=_numbered(tuple(each.shape.values()) for each in run),
            states=_numbered(accumulate((each.step.about.change for each in run[:-1]), initial=0)),
            trains=np.array([each.step.trains for each in run]),
            events=np.array([len(each.step.program.events) for each in run]),
            peaks=self._peaks,
            own=len(run),
            lead=_LEAD,
            steps_at=lambda indices: list(map(self._in_run, indices)),
        )
        return [timeline]

    def _in_run(self, index: int) -> RunStep:
        entry, step, shape, batch = self._run[index]
        kind = Stage.TRAINING if step.trains else Stage.EVALUATION if index else Stage.SETUP
        return RunStep(step.program, shape, self._where(kind, batch, entry.position - (not step.trains)))

    def _where(self, kind: Stage, batch: Shape, position: int | None) -> RunPosition:
        return RunPosition(kind, batch, position=position)

    @cached_property
    def _at_worst(self) -> dict[int, _Placed]:
        """For each kind of step, its heaviest place in the run, with the worst batch that another order could make."""
        heaviest: dict[StepTrace, int] = {}
        for index, (entry, step, *_) in enumerate(self._run):
            table = self._tables[entry.survey] if entry.survey != NONE else None
            if table and len(table.shapes[BATCH]) > table.listed:
                earlier = self._run[heaviest.setdefault(step, index)].entry
                heaviest[step] = index if entry.held > earlier.held else heaviest[step]
        found = {}
        for index in heaviest.values():
            entry = self._run[index].entry
            table = self._tables[entry.survey]
            rows = range(table.listed, len(table.shapes[BATCH]))
            options = [self._place(entry, shape_at(table.shapes, row)) for row in rows]
            if options := [each for each in options if not each.step.about.is_exact]:
                found[index] = options[int(self._peaks_of(options).argmax())]
        return found | self._worst

    @cached_property
    def other_orders(self) -> StepSequence | None:
        """The run in brief, with the worst batch in some of its steps. No order has that batch twice in a row."""
        worst = dict(self._at_worst)
        if not worst:
            return None
        peaks = dict(zip(worst, self._peaks_of(list(worst.values())).tolist(), strict=True))
        for index in sorted(worst, key=peaks.__getitem__):
            if index - 1 in worst or index + 1 in worst:
                del worst[index]
        sequence = StepSequence(0)
        for index in leading_to(self.timelines[0], sorted(worst)):
            step = self._in_run(index)
            if index in worst:
                where = self._where(step.where.kind, worst[index].batch, None)
                step = RunStep(worst[index].step.program, worst[index].shape, where)
            elif index:
                step = step._replace(where=step.where._replace(position=None, batch=-1))
            sequence.steps.append(step)
        return sequence

    def locate(self, where: RunPosition) -> tuple[int | None, int | None]:
        if where.kind is Stage.SETUP:
            return 0, 0
        if where.position is None:
            return None, None
        entry = self._places.get(where.position)
        if entry is None:
            return 1, 0
        return (1, entry.position + 1) if entry.survey == NONE else (max(entry.epoch, 1), entry.batch + 1)

    def sample_ids(self, where: RunPosition) -> list[str]:
        """The samples of one of the run's own training batches or of the worst possible one; none for any other."""
        entry = (
            self._places.get(where.position) if where.position is not None else next(iter(self._places.values()), None)
        )
        if where.kind is not Stage.TRAINING or entry is None or entry.survey == NONE or entry.survey in self._changed:
            return []
        survey = self._surveys[entry.survey]
        place = survey.listed if where.position is None else entry.batch
        return dict(survey.samples.names).get(place, []) if survey.samples else []

    @cached_property
    def highest_peak(self) -> float:
        return float(max(self._peaks.max(), self._peaks_of(list(self._at_worst.values())).max(initial=0)))

    @property
    def growth_per_update(self) -> float:
        piled = [each for each in self._run if each.entry.piled]
        if not self.leaks or not piled:
            return 0
        top = max(piled, key=lambda each: each.entry.piled).entry
        early = (each.entry for each in self._run if each.entry.piled <= top.piled // 1000)
        start = max((each for each in early if each.position <= top.position), key=lambda each: each.position)
        trained = [each.step for each in self._run if each.step.trains]
        updates = sum(step.updates for step in trained) / len(trained)
        steps = top.position - start.position
        return (top.piled - start.piled) / max(steps * updates, 1) if steps else 0

    def leaked_and_peak(self, where: RunPosition) -> tuple[float, float]:
        entry = self._places.get(where.position or 0)
        index = next((at for at, each in enumerate(self._run) if each.entry is entry), 0)
        leaked = self._run[index].entry.piled if self.leaks else 0
        return leaked, self._peaks[index] - leaked

    def assumptions(self, reported: StepSequence) -> Iterator[str]:
        yield from super().assumptions(reported)
        if self.endless:
            yield (
                f"The loop has no end that could be seen, so it was followed for {self.steps:,} steps. Any code "
                "after it was not run."
            )


def _largest_by_survey(tables: Sequence[ShapeTable]) -> list[Shape]:
    return [{name: int(column.max()) for name, column in table.shapes.items()} for table in tables]


def _numbered(values: Iterable[Hashable]) -> np.ndarray:
    """A number for each value, the same for equal ones."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])
