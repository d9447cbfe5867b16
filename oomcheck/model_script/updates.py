"""Runs our loop's updates under the tracer, and keeps what each did and the time in the run that it stands for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from oomcheck.meta.state import Tracing
from oomcheck.meta.values.numbers import UnknownFloat
from oomcheck.model_script.carried import Carried
from oomcheck.model_script.loop import Job
from oomcheck.trace.schedule import Step, StepKind, When
from oomcheck.tracing import failures, growth
from oomcheck.tracing.annotator import SymbolValues
from oomcheck.tracing.counters import Counter, Counters, Operand, Relation, Snapshot, Test, period_in_cycles, rates_of
from oomcheck.tracing.garbage import Garbage
from oomcheck.tracing.instrument import Listener
from oomcheck.tracing.patches import random_draws
from oomcheck.tracing.patches.data_ptr import NativeCalls

SMALLEST_GROWTH = 4096
"""Less than this in an update, such as a list of losses, is not worth more updates to look for its end."""


@dataclass(eq=False)
class Update:
    time: int
    steps: list[Step]
    programs: range
    hits: set[Test]
    """The periodic comparisons whose remainder came up."""
    crossed: list[Test]
    """The comparisons whose counter passed its bound."""
    every: int = 0
    """After how many updates it comes again, if it is a rare one."""
    stage: int = 0
    """How many bounds were passed before it."""
    dropped: bool = False
    """Whether an earlier update stands for it."""

    def scheduled(self, when: When) -> list[Step]:
        return [step._replace(when=when) for step in self.steps]


@dataclass(eq=False)
class Updates(Listener):
    job: Job
    sizes: SymbolValues
    tracing: Tracing
    done: list[Update] = field(default_factory=list)
    time: int = 0
    counters: Counters = field(default_factory=Counters)
    rates: dict[Counter, float] = field(default_factory=dict)
    snapshots: list[Snapshot] = field(default_factory=list)
    """One after each of the last three updates, if none was skipped in between."""
    whole: bool = False
    """Whether an update has all its batches. Otherwise one stands for any number in the middle."""
    held: dict[Counter, float] = field(default_factory=dict)
    """Counters that comparisons see at a fixed value."""
    wandering: set[Counter] = field(default_factory=set)
    """Floats that move at no steady rate, as a decaying temperature does. Comparing one is an unknown branch."""

    def __post_init__(self) -> None:
        self.carried = Carried(self.job.models.values(), self.job.optimizers)
        self._garbage, self._before = Garbage(self.tracing), self.counters.snapshot()

    def read(self, operand: Operand, value: Any) -> Any:
        seen = self.counters.read(operand, value, in_model=True)
        test = self.counters.tests.get(operand.comparison) if self.held or self.wandering else None
        counter = test.counters.get(operand.number) if test and type(seen) in (int, float) else None
        return UnknownFloat(seen) if counter in self.wandering else self.held.get(counter, seen) if counter else seen

    def run(self) -> Update:
        steps = self.batches(lambda: self.sizes)
        self.carried.look()
        self.snapshots = [*self.snapshots[-2:], self.counters.snapshot()]
        if len(self.snapshots) == 3:
            self._measure_rates()
        programs = range(steps[0].program, steps[-1].program + 1)
        crossed = list(dict.fromkeys([*self.counters.crossed(self.rates, self._before), *self._restarted()]))
        self.done.append(Update(self.time, steps, programs, set(self.counters.hits), crossed))
        self.time, self._before = self.time + 1, self.snapshots[-1]
        return self.done[-1]

    def batches(self, next_sizes: Callable[[], SymbolValues]) -> list[Step]:
        """The batches of one update."""
        self.counters.hits.clear()
        accumulation, steps = self.job.training.gradient_accumulation, []
        if accumulation > 1:
            steps.append(self._batch(StepKind.FIRST, next_sizes()))
            if not self.done:
                before = self.counters.snapshot()
                steps.append(self._batch(StepKind.MIDDLE, next_sizes()))
                self.whole = self._moved(before) or self._keeps_more(steps[-1].program)
            for middle in range(len(steps) - 1, accumulation - 2 if self.whole else 1):
                steps.append(self._batch(StepKind.MIDDLE, next_sizes())._replace(middle=middle))
        return [*steps, self._batch(StepKind.UPDATE, next_sizes())]

    def _batch(self, kind: StepKind, sizes: SymbolValues) -> Step:
        step = Step(kind, self.tracing.recorder.begin())
        random_draws.seed()
        self.job.step(sizes, update=kind is StepKind.UPDATE)
        self._garbage.collect(recurs=bool(self.done))
        if self.tracing.part(NativeCalls):
            raise failures.native_call(self.tracing.part(NativeCalls)[0])
        return step

    def _restarted(self) -> Iterator[Test]:
        """The comparisons whose counter was about to pass its bound, and started again instead."""
        for test in self.counters.tests.values():
            for counter, bound in test.bounds(self.rates) if test.comparison.relation is not Relation.PERIOD else ():
                before, rate = self._before.get(counter, counter.value), self.rates[counter]
                if (counter.value - before) / rate < 0 <= (bound - before) / rate <= 1:
                    yield test

    def _moved(self, before: Snapshot) -> bool:
        return any(before.get(counter, value) != value for counter, value in self.counters.snapshot().items())

    def _keeps_more(self, program: int) -> bool:
        net = growth.net_bytes(self.tracing.recorder, range(program, program + 1), growth.MODEL_PHASES)
        return sum(net.values()) > SMALLEST_GROWTH

    def _measure_rates(self) -> None:
        first, second, third = self.snapshots
        steady = rates_of(self.snapshots)
        for counter in first:
            changes = second[counter] - first[counter], third[counter] - second[counter]
            if not any(changes):
                self.rates.pop(counter, None)
            elif counter not in steady and type(counter.seen) is float and changes[0] * changes[1] > 0:
                self.wandering.add(counter)
        self.rates |= steady

    @property
    def moves(self) -> bool:
        """Whether anything has counted the last two updates."""
        return self._moved(self.snapshots[-2]) or bool(self.rates or self.carried.counters or self.carried.filling)

    def skip(self, updates: int) -> None:
        """Moves time and the counters on, as if so many more updates had run."""
        if updates > 0:
            self.counters.advance(self.rates, updates)
            self.time, self.snapshots, self._before = self.time + updates, [], self.counters.snapshot()

    def periods(self, update: Update) -> dict[Test, int]:
        """In updates, of the periodic comparisons on a counter that an update hit."""
        periods = {test: period_in_cycles(test, self.rates) or 1 for test in update.hits}
        return {test: period for test, period in periods.items() if period > 1}

    def net_bytes(self, first: Update, last: Update | None = None) -> dict[str, int]:
        return growth.net_bytes(self.tracing.recorder, range(first.programs.start, (last or first).programs.stop))
