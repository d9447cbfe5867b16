"""Writes what a pass saw of a script out as a trace."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

from oomcheck.meta.recorder import made_in
from oomcheck.meta.symbolic.algebra import NodeTable
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.script import groups
from oomcheck.script.feeds import Epoch
from oomcheck.script.observer import ScriptObserver
from oomcheck.script.steady_state import JOINS
from oomcheck.script.timeline import Entry, Occurrence, Skipped, TracedStep, steps_in
from oomcheck.trace.evaluate import Expressions
from oomcheck.trace.format import Action, Growth, Trace
from oomcheck.trace.schedule import Step, StepKind, When, training_kind
from oomcheck.trace.script import NONE, ScriptStep, ScriptTrace, Skip, Survey
from oomcheck.trace.symbols import BATCH, CONTENT, LAYOUT, SKIPPED, dims_of
from oomcheck.tracing.assemble import Assembler, kind_of
from oomcheck.tracing.single_pass import needed_bytes, new_trace


def write_trace(observer: ScriptObserver, epochs: Sequence[Epoch], ranks: int, loop: dict[str, Any]) -> Trace:
    tracing, timeline, table = observer.tracing, observer.pacer.timeline, NodeTable()
    steps = steps_in(timeline)
    peaks = _peaks(observer)
    group_of = {step: number for number, group in enumerate(groups.group_steps(steps)) for step in group}
    growth = _Growth(observer, timeline)
    assembler = Assembler(tracing.recorder, table, groups.successors(steps))
    table.rename({})
    programs = [assembler.program(tracing.recorder.programs[0])]
    schedule = [Step(StepKind.SETUP, 0, When(0, 0))]
    described = [
        ScriptStep(
            [],
            _example(next(step for step in steps if step.backward)),
            NONE,
            0,
            NONE,
            False,
            True,
            False,
            peaks[0],
            0,
            0,
            [],
        )
    ]
    for step in steps:
        guards = groups.write_guards(step, tracing.algebra, table)
        table.rename({**(step.fed.symbols if step.fed else {}), SKIPPED: SKIPPED})
        programs.append(assembler.program(step.events))
        kind = (
            training_kind(fresh=not step.phase, update=bool(step.updates))
            if step.backward
            else StepKind.NEXT_EVALUATION
        )
        schedule.append(Step(kind, step.program, When(step.position, 0)))
        example = _example(step)
        described.append(
            ScriptStep(
                guards=guards,
                example=example,
                survey=step.fed.feed.epoch.number if step.fed else NONE,
                batch=step.fed.place if step.fed else 0,
                group=group_of.get(step, NONE),
                is_template=bool(step.stretch and step.stretch.template and step in step.stretch.template.entries),
                exact=step.reads_content or _is_pinned(Expressions(table.nodes, guards), example),
                reads_content=groups.reads_content(step),
                peak=peaks[step.program],
                traced_before=growth.traced_before[step],
                skipped_before=growth.skipped_before[step],
                releases=[name for name in programs[-1].earlier if name.rpartition("#")[0] in growth.released[step]],
                backward_passes=step.backward_passes,
            )
        )
    table.rename({})
    index = {entry: at for at, entry in enumerate(timeline, 1)}
    script = ScriptTrace(
        steps=described,
        timeline=[
            0,
            *(entry.program if isinstance(entry, TracedStep) else growth.write(entry, index) for entry in timeline),
        ],
        surveys=[
            Survey({name: column.tolist() for name, column in each.shapes.items()}, each.listed) for each in epochs
        ],
        recurring={index[step]: When(step.position, step.every) for step in steps if step.every},
        endless=observer.pacer.endless,
        ranks=ranks,
        loop=loop,
    )
    return new_trace(observer, table, programs, schedule, growth=growth.sources(table), script=script)


def _example(step: TracedStep) -> dict[str, int]:
    return step.fed.example if step.fed else {BATCH: step.rows, LAYOUT: 0, CONTENT: 0}


def _peaks(observer: ScriptObserver) -> list[int]:
    peaks, held = [], 0
    for events in observer.recorder.programs:
        most = held
        for action, allocation in events:
            if action != Action.EMPTY_CACHE:
                held += needed_bytes(allocation) * (1 if action == Action.ALLOCATE else -1)
                most = max(most, held)
        peaks.append(most)
    return peaks


def _is_pinned(guards: Expressions, example: dict[str, int]) -> bool:
    """Whether some length cannot move either way, not even by a step that keeps it aligned."""
    moves = (1, -1, 64, -64)
    return any(
        not any(all(guards.at({**example, name: example[name] + move})) for move in moves) for name in dims_of(example)
    )


class _Growth:
    """Makes the sizes of what grows from step to step follow the number of steps that were skipped.

    Training and evaluation are counted apart. A count starts again when the growing tensor is back to a smaller size.
    """

    def __init__(self, observer: ScriptObserver, timeline: Sequence[Entry]) -> None:
        self._skips = [entry for entry in timeline if isinstance(entry, Skipped)]
        self.traced_before: dict[Entry, int] = {}
        self.skipped_before: dict[Entry, int] = {}
        self.released: dict[TracedStep, set[str]] = {}
        self._per_repeat: dict[Skipped, int] = {}
        symbol = observer.tracing.algebra.symbol(SKIPPED, 0).value
        slopes = {lane: self._slopes(timeline, lane) for lane in (False, True)}
        traced, skipped, sizes = Counter[bool](), Counter[bool](), dict[bool, int]()
        piled, live = {kind for skip in self._skips for kind in skip.leaking}, Counter[str]()
        for entry in timeline:
            lane = _trains(entry)
            if isinstance(entry, TracedStep):
                growing = (
                    [(each, slopes[lane][at]) for at, each in entry.placed().items() if at in slopes[lane]]
                    if slopes[lane]
                    else []
                )
                size = sum(hint(allocation.request.size) for allocation, _ in growing)
                # A size that follows the loop's own index has grown by itself, since that was really moved on.
                by_itself = (
                    size - sizes.get(lane, 0) > sum(hint(slope) for _, slope in growing) * (skipped[lane] + 3) / 2
                )
                if (growing and (size < sizes.get(lane, 0) or (by_itself and skipped[lane] > 3))) or (
                    entry.stretch and not lane and entry.stretch.units[:1] in ([], [[entry]])
                ):
                    skipped[lane] = traced[lane] = 0
                sizes[lane] = size if growing else sizes.get(lane, 0)
                for allocation, slope in growing:
                    allocation.request = allocation.request._replace(size=allocation.request.size + slope * symbol)
                self.released[entry] = _emptied(entry, piled, live)
            self.traced_before[entry], self.skipped_before[entry] = traced[lane], skipped[lane]
            if isinstance(entry, TracedStep):
                traced[lane] += 1
            else:
                self._per_repeat[entry] = self._steps_of_growth(entry, lane, skipped[lane]) if slopes[lane] else 0
                skipped[lane] += self._per_repeat[entry] * entry.times

    def _steps_of_growth(self, skip: Skipped, lane: bool, skipped: int) -> int:
        own = [step for step in steps_in(skip.entries) if step.backward == lane]
        if not skip.whole_epochs:
            return len(own) if skip.slopes or skip.leak else 0
        at_start = self.skipped_before[own[0]]
        return len(own) + skipped - at_start if at_start else 0

    def _slopes(self, timeline: Sequence[Entry], lane: bool) -> dict[Occurrence, Size]:
        """In bytes for each step. Joining a list that grew takes as many more bytes as the list holds."""
        slopes: dict[Occurrence, Size] = {}
        for skip in (skip for skip in self._skips if _trains(skip) == lane and not skip.whole_epochs):
            count = sum(step.backward == lane for step in steps_in(skip.entries))
            slopes |= {at: -(-hint(slope) // count) for at, slope in skip.slopes.items()}
            stretch = steps_in(skip.entries)[0].stretch
            last = next(step for step in reversed(steps_in(timeline)) if step.stretch is stretch)
            usual = set(chain.from_iterable(step.placed() for step in steps_in(skip.entries)))
            joined = [
                (at, hint(each.request.size))
                for at, each in last.placed().items()
                if each.operator in JOINS and at not in usual
            ]
            for at, size in joined if skip.leak else ():
                slopes[at] = skip.leak * size // sum(size for _, size in joined) // count
            slopes |= _derived(last, usual, slopes)
        return slopes

    def write(self, skip: Skipped, index: dict[Entry, int]) -> Skip:
        return Skip(
            entries=[index[entry] for entry in skip.entries],
            times=skip.times,
            whole_epochs=skip.whole_epochs,
            survey=skip.feed.epoch.number if skip.feed else NONE,
            first_batch=skip.first_batch,
            batches=skip.batches,
            leak=skip.leak,
            growth_steps=self._per_repeat[skip],
            traced_before=self.traced_before[skip],
            skipped_before=self.skipped_before[skip],
        )

    def sources(self, table: NodeTable) -> list[Growth]:
        """What leaks or grows, largest first."""
        found: Counter[tuple[str, str]] = Counter()
        for skip in self._skips:
            for step in steps_in(skip.entries):
                for at, allocation in step.placed().items():
                    if at[0] in skip.leaking or at in skip.slopes:
                        size = hint(skip.slopes.get(at, allocation.request.size))
                        found[allocation.site.line, allocation.site.module] = size
        return [Growth(table.index(size), line, module) for (line, module), size in found.most_common()]


def _derived(step: TracedStep, usual: set[Occurrence], slopes: dict[Occurrence, Size]) -> dict[Occurrence, Size]:
    """What is computed at the end from a tensor that grew, such as a softmax of all outputs, grows in proportion.

    It is known by having the grown tensor's number of rows among its sizes.
    """
    shares: dict[int, float] = {}
    derived: dict[Occurrence, Size] = {}
    for at, allocation in step.placed().items():
        size, shape = hint(allocation.request.size), [hint(each) for each in allocation.request.shape]
        if at in slopes and shape and size:
            shares[shape[0]] = hint(slopes[at]) / size
        elif at not in usual and (share := next((shares[each] for each in shape if each in shares), None)):
            derived[at] = math.ceil(size * share)
    return derived


def _trains(entry: Entry) -> bool:
    return entry.backward if isinstance(entry, TracedStep) else any(map(_trains, entry.entries))


def _emptied(step: TracedStep, piled: set[str], live: Counter[str]) -> set[str]:
    """The kinds of allocation that had piled up, and of which this step frees all but its own."""
    emptied = set()
    for action, allocation in step.events if piled else ():
        if (
            action != Action.EMPTY_CACHE
            and allocation.made_in != allocation.freed_in
            and (kind := kind_of(allocation)) in piled
        ) and action == Action.FREE:
            live[kind] -= 1
            emptied |= {kind} if live[kind] <= 0 else set()
    live.update(
        kind for each in made_in(step.events) if each.made_in != each.freed_in and (kind := kind_of(each)) in piled
    )
    return emptied
