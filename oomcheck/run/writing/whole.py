"""Writes what a pass saw of a script out as a trace."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from oomcheck.guesses import Guess
from oomcheck.meta.recorder import Events, RecordedAllocation
from oomcheck.meta.symbolic.algebra import GUESS, NodeTable
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.run.batches.feeds import Epoch, Feed
from oomcheck.run.observer import ScriptObserver
from oomcheck.run.steps import FEWEST_LEAKED, Kind, Numbers, Ran, Skipped, Steps
from oomcheck.run.writing.programs import ProgramWriter, Written, formulas_of
from oomcheck.trace.evaluate import Expressions
from oomcheck.trace.format import Action, Program, Trace
from oomcheck.trace.schedule import ScheduledStep, StepKind, training_kind
from oomcheck.trace.script import NONE, LeakSite, RehearsedStep, ScriptStep, ScriptTrace, Skip, Survey
from oomcheck.trace.symbols import BATCH
from oomcheck.tracing.single_pass import guess_doubt, new_trace

_LEAST_LEAK = 2**20
"""The bytes of a pile that is worth calling a leak."""


class _DistinctSteps:
    """Steps that were traced with symbols of their own are often one program once those are named by their dims."""

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self.programs: list[Program] = []
        self.steps: list[ScriptStep] = []
        self.schedule: list[ScheduledStep] = []
        self.places: dict[tuple[Kind, Numbers], tuple[int, int]] = {}
        """The number of each step's program, and its row among that one's shapes."""
        self._numbers: dict[Hashable, int] = {}

    def add(self, kind: Kind, program: Program, step: ScriptStep) -> None:
        role = _kind_of_step(kind)
        facts = (
            role,
            *step.shapes,
            step.is_exact,
            step.takes_batch,
            step.change,
            step.backward_passes,
            *step.short_loops,
        )
        number = self._numbers.setdefault((facts, *map(tuple, vars(program).values())), len(self.steps))
        if number == len(self.steps):
            self.programs.append(program)
            self.steps.append(step._replace(shapes={name: [] for name in step.shapes}))
            self.schedule.append(ScheduledStep(role, number))
        self.steps[number] = self.steps[number]._replace(guards=self._either(self.steps[number].guards, step.guards))
        shapes = self.steps[number].shapes
        self.places |= {(kind, each): (number, row) for row, each in enumerate(kind.numbers, len(shapes[BATCH]))}
        for name, column in step.shapes.items():
            shapes[name] += column

    def _either(self, first: list[int], second: list[int]) -> list[int]:
        """Guards that hold wherever all of one list do."""
        common = set(first).intersection(second)
        own = [[guard for guard in guards if guard not in common] for guards in (first, second)]
        if not all(own):
            return sorted(common)
        sides = (functools.reduce(functools.partial(self._table.node, "and"), guards) for guards in own)
        return [*sorted(common), self._table.node("or", *sides)]


def write_trace(
    observer: ScriptObserver, epochs: Sequence[Epoch], ranks: int, loop: dict[str, Any], *, endless: bool
) -> tuple[Trace, list[Guess]]:
    """The trace, and its doubts about guessed integers that no symbol has carried into a size."""
    steps, table = observer.steps, NodeTable()
    kinds = list(steps.kinds.values())
    formulas = formulas_of(kinds)
    written = {kind: ProgramWriter(kind, table, formulas).write() for kind in kinds}
    table.rename({})
    distinct = _DistinctSteps(table)
    for kind in kinds:
        distinct.add(kind, written[kind].program, _described(kind, written[kind], table))
    last = _freed_last(observer.step.events if observer.step else [])
    script = ScriptTrace(
        steps=distinct.steps,
        timeline=[
            _entry(each, *distinct.places[each.kind, each.numbers]) if isinstance(each, Ran) else _skip(each, last)
            for each in steps.timeline
        ],
        surveys=list(map(_survey, epochs)),
        training_steps=steps.position,
        endless=endless,
        ranks=ranks,
        leaks=_leaks(steps),
        loop=loop,
    )
    in_sizes = set(table.guesses)
    table.guesses |= observer.tracing.unknowns.sizing_lines
    for condition in observer.tracing.algebra.guards:
        if any(name.startswith(GUESS) for name in condition.symbols):
            table.index(condition)
    trace = new_trace(observer, table, distinct.programs, distinct.schedule, script)
    if models := observer.seen_models.values():
        weights, trained = sum(each.sizes.total() for each in models), sum(each.trained for each in models)
        trace = replace(
            trace, parameters=max(weights, trace.parameters), trainable_parameters=trained or trace.trainable_parameters
        )
    return trace, [guess_doubt(line) for line in table.guesses - in_sizes]


def _kind_of_step(kind: Kind) -> StepKind:
    step = kind.first
    if not step.trains:
        return StepKind.NEXT_EVALUATION if step.number else StepKind.SETUP
    return training_kind(fresh=not step.accumulated, update=bool(step.updates))


def _described(kind: Kind, written: Written, table: NodeTable) -> ScriptStep:
    step, shapes = kind.first, [dict(each) for each in written.shapes.values()]
    guards = Expressions(table.nodes, written.guards)
    return ScriptStep(
        guards=written.guards,
        shapes={name: [shape[name] for shape in shapes] for name in shapes[0]},
        is_exact=step.is_exact(shapes[0], lambda shape: all(guards.at(shape))),
        takes_batch=BATCH in step.dims and not step.reads_counts,
        rise=written.rise,
        change=kind.change,
        backward_passes=step.backward_passes,
        with_gradients=step.with_gradients,
        short_loops=sorted(written.short_loops),
    )


def _survey(epoch: Epoch) -> Survey:
    shapes = {name: column.tolist() for name, column in epoch.shapes.items()}
    return Survey(shapes, epoch.listed, epoch.samples, sorted(epoch.totals))


def _survey_of(feed: Feed | None) -> int:
    return feed.epoch.number if feed and feed.epoch else NONE


def _entry(ran: Ran, step: int, row: int) -> RehearsedStep:
    fed = ran.fed
    survey, place = (_survey_of(fed.feed), fed.place) if fed else (NONE, 0)
    return RehearsedStep(
        step, row, survey, place, ran.position, ran.epoch, ran.held, ran.piled, bool(fed and fed.is_worst)
    )


def _freed_last(events: Events) -> set[RecordedAllocation]:
    """What the run frees after its last allocation, which is as good as never."""
    return {each for _, each in takewhile(lambda event: event[0] != Action.ALLOCATE, reversed(events))}


def _skip(skipped: Skipped, freed_last: set[RecordedAllocation]) -> Skip:
    entries, times, position, feed, first_batch, batches, ballast = skipped
    is_kept = all(each.freed_in is None or each in freed_last for each in ballast)
    piled = sum(hint(each.request.size) for each in ballast) // times if is_kept else 0
    return Skip(entries, times, position, _survey_of(feed), first_batch, batches, piled)


def _leaks(steps: Steps) -> list[LeakSite]:
    """The piles that kept growing, largest first."""
    piles = (
        pile for pile in steps.piles.values() if pile.keeps_growing or (pile.most >= FEWEST_LEAKED and not pile.is_ring)
    )
    return [
        LeakSite(pile.latest.site.line, pile.latest.site.module)
        for pile in sorted(piles, key=lambda pile: -pile.most_bytes)
        if pile.most_bytes >= _LEAST_LEAK and pile.latest
    ]
