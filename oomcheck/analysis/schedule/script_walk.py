"""Lists the steps of a script's run that go through the allocator."""

import math
from collections.abc import Sequence

import numpy as np

from oomcheck.analysis.replay.sequence import RunPosition, RunStep, Stage, StepSequence
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.analysis.schedule.planner import STEP_COST
from oomcheck.analysis.schedule.script_steps import StandIns, StepTrace
from oomcheck.analysis.schedule.step_choice import choose_steps, spaced
from oomcheck.trace.evaluate import Columns, shape_at
from oomcheck.trace.schedule import HORIZON, StepKind
from oomcheck.trace.script import NONE, ScriptTrace, Skip
from oomcheck.trace.symbols import CONTENT, SKIPPED

_REPEATS_OF_ONE_SHAPE = 24
"""The allocator settles within a few steps of one shape."""
_RECURRENCES = 8
"""How many times a rare step is replayed in one skipped stretch."""


class Walk:
    """Goes through the timeline, and lists the steps to replay."""

    def __init__(
        self,
        script: ScriptTrace,
        steps: Sequence[StepTrace],
        tables: Sequence[Columns],
        listed: Sequence[int],
        stand_ins: StandIns,
        scratch: Scratch,
        rooms: Sequence[int],
    ) -> None:
        self._script, self._steps, self._tables, self._listed = script, steps, tables, listed
        self._stand_ins, self._scratch, self._rooms = stand_ins, scratch, rooms
        self.sequence = StepSequence(0)
        self.position = self._epoch = 0
        self.places: dict[int, tuple[int, int]] = {}
        self.own_places: dict[int, RunStep] = {}
        """Each traced step, as it was first listed."""
        self.leaked_before: dict[int, float] = {}
        self.most_leaked = self._leaked = self._owed = 0.0
        self.left_out_shapes = False
        self._follower: int | None = None
        """The step that comes after a rare one, and frees what that left."""

    def steps_in(self, entry: int | Skip, *, all_repeats: bool = False) -> int:
        """The training steps in a step, or in one repeat of a skip."""
        if isinstance(entry, int):
            return self._steps[entry].trains
        once = sum(self.steps_in(self._script.timeline[at], all_repeats=True) for at in entry.entries)
        return once * entry.times if all_repeats else once

    def updates_in(self, skip: Skip) -> int:
        inner = [self._script.timeline[at] for at in skip.entries]
        return sum(
            self._steps[each].kind is StepKind.UPDATE if isinstance(each, int) else each.times * self.updates_in(each)
            for each in inner
        )

    def visit(self, index: int, skipped: int, budget: int) -> None:
        """`skipped` is what the repeats around this entry add to the symbol for skipped steps."""
        entry = self._script.timeline[index]
        if isinstance(entry, int):
            about = self._steps[entry].about
            self._add(self._steps[entry], about.survey, about.batch, skipped + about.skipped_before, in_place=True)
            self.own_places.setdefault(entry, self.sequence.steps[-1])
            self._follower = None
        else:
            self._repeat(entry, skipped, budget)

    def _add(
        self, step: StepTrace, survey: int, batch: int, skipped: int, *, in_place: bool, shift: int | None = None
    ) -> None:
        """`shift` is the number of traced steps before this place, for a step that is not at its own."""
        row = 0 if survey == NONE else batch % self._listed[survey]
        chosen, shape = self._stand_ins.of(step, survey, row, in_place=in_place)
        own = shape if survey == NONE else shape_at(self._tables[survey], row)
        if SKIPPED in chosen.sizes.expressions.symbols.values():
            before = step.about.traced_before if shift is None else shift
            shape = {**shape, SKIPPED: skipped + before - chosen.about.traced_before}
        if step.trains:
            self._epoch += survey != NONE and batch == 0
            self.places[self.position] = (1, self.position + 1) if survey == NONE else (max(self._epoch, 1), batch + 1)
            self.leaked_before[self.position] = self._leaked
            where = RunPosition(Stage.TRAINING, own, position=self.position)
        else:
            where = RunPosition(
                Stage.EVALUATION if self.sequence.steps else Stage.SETUP, own, position=self.position - 1
            )
        self.sequence.steps.append(RunStep(chosen.program, shape, where, self._owed, step.about.releases))
        self.sequence.training_steps += step.trains
        self.position += step.trains
        self._owed, self._leaked = 0, 0 if step.about.releases else self._leaked

    def _repeat(self, skip: Skip, skipped: int, budget: int) -> None:
        entries = [self._script.timeline[at] for at in skip.entries]
        own = [self._steps[each] for each in entries if isinstance(each, int)]
        whole_epochs = skip.whole_epochs
        length, times = self.steps_in(skip), skip.times or self._until_full(skip)
        events = sum(len(step.program.events) + STEP_COST for step in own)
        repeats = self._choose(
            skip, own, times, skipped, max(budget // events // (8 if whole_epochs else 1), 1 if whole_epochs else 8)
        )
        epochs = sum(step.trains and step.about.survey != NONE and step.about.batch == 0 for step in own) * whole_epochs
        done = 0
        for repeat in [*repeats, times]:
            passed = repeat - done
            self.position, self._epoch = self.position + passed * length, self._epoch + passed * epochs
            self._owed, self._leaked = self._owed + passed * skip.leak, self._leaked + passed * skip.leak
            self._follower = None if passed else self._follower
            if repeat < times and whole_epochs:
                for index in skip.entries:
                    self.visit(index, skipped + (repeat + 1) * skip.growth_steps, budget // len(repeats))
            elif repeat < times:
                self._cycle(skip, repeat, skipped, budget)
            self._leaked += skip.leak * (repeat < times and not whole_epochs)
            self.most_leaked, done = max(self.most_leaked, self._leaked), repeat + 1

    def _until_full(self, skip: Skip) -> int:
        """How often a loop with no end repeats: until what it leaks has filled the card."""
        if not (skip.leak or skip.growth_steps):
            return 0
        most = HORIZON // max(self.steps_in(skip), 1)
        return most if skip.growth_steps and not skip.leak else min(math.ceil(max(self._rooms) / skip.leak), most)

    def _takes_batch(self, skip: Skip, entry: int | Skip) -> bool:
        return isinstance(entry, int) and skip.survey != NONE and self._steps[entry].about.survey == skip.survey

    def _cycle(self, skip: Skip, repeat: int, skipped: int, budget: int) -> None:
        entries = [self._script.timeline[at] for at in skip.entries]
        fed, taken, counted = sum(self._takes_batch(skip, each) for each in entries), 0, 0
        trains = self.steps_in(skip) > 0
        for index, entry in zip(skip.entries, entries, strict=True):
            if isinstance(entry, Skip) or self._steps[entry].trains != trains:
                follower = self._follower
                self.visit(index, 0, budget // 64)
                self._follower = follower
                continue
            step, batch = self._steps[entry], 0
            if self._takes_batch(skip, entry):
                batch, taken = skip.first_batch + repeat * skip.batches + taken * skip.batches // fed, taken + 1
            grown = skipped + skip.skipped_before + repeat * skip.growth_steps + counted * bool(skip.growth_steps)
            counted += 1
            rare = self._recurring_at(self.position) if trains else None
            follower, self._follower = self._follower, None
            given = self._script.timeline[rare] if rare is not None else follower
            chosen = self._steps[given] if isinstance(given, int) and self._is_like(self._steps[given], step) else step
            self._add(
                chosen,
                step.about.survey if skip.survey == NONE else skip.survey,
                batch,
                grown,
                in_place=chosen is not step,
                shift=skip.traced_before,
            )
            if rare is not None and chosen is not step:
                self._after_rare(rare, budget)

    def _is_like(self, first: StepTrace, second: StepTrace) -> bool:
        return first.kind == second.kind and first.about.example.keys() == second.about.example.keys()

    def _recurring_at(self, position: int) -> int | None:
        found = [index for index, when in self._script.recurring.items() if when.holds(position)]
        return max(found, key=lambda index: (self._script.recurring[index].every, index), default=None)

    def _after_rare(self, index: int, budget: int) -> None:
        """What followed it when it was traced, such as an evaluation, up to the next training step."""
        for at, entry in enumerate(self._script.timeline[index + 1 :], index + 1):
            if self.steps_in(entry):
                self._follower = entry if isinstance(entry, int) else None
                return
            self.visit(at, 0, budget // 16)

    def _choose(self, skip: Skip, own: Sequence[StepTrace], times: int, skipped: int, allowance: int) -> list[int]:
        """Which repeats go through the allocator."""
        grows, length = skip.leak or skip.growth_steps, self.steps_in(skip)
        table = self._tables[skip.survey] if skip.survey != NONE else {}
        varies = any(
            np.ptp(column[: self._listed[skip.survey] - 1]) for name, column in table.items() if name != CONTENT
        )
        if not (varies or grows):
            allowance = min(allowance, _REPEATS_OF_ONE_SHAPE if not skip.whole_epochs else 3)
        if times <= allowance:
            return list(range(times))
        self.left_out_shapes |= bool(varies or grows)
        candidates = np.arange(times) if times <= HORIZON else np.linspace(0, times - 1, HORIZON).astype(int)
        peaks = np.zeros(len(candidates))
        for at, step in enumerate(own) if varies or grows else ():
            fed = skip.survey != NONE and step.about.survey == skip.survey
            rows = (
                (skip.first_batch + candidates * skip.batches + at * skip.batches // len(own))
                % self._listed[skip.survey]
                if fed
                else 0 * candidates
            )
            more = {SKIPPED: skipped + skip.skipped_before + (candidates + 1) * skip.growth_steps}
            peaks = np.maximum(
                peaks, self._stand_ins.peaks(step, skip.survey if fed else NONE, rows, more, self._scratch)
            )
        peaks += self._leaked + candidates * skip.leak
        chosen = (
            {*candidates[choose_steps(peaks, allowance, self._rooms)].tolist()}
            if not skip.whole_epochs or grows
            else {*range(allowance)}
        )
        for when in self._script.recurring.values() if length and not skip.whole_epochs else ():
            first = self.position + (when.start - self.position) % when.every
            for position in spaced(np.arange(first, self.position + times * length, when.every), _RECURRENCES).tolist():
                chosen |= {
                    (position - self.position) // length,
                    min((position - self.position) // length + 1, times - 1),
                }
        return sorted(chosen)
