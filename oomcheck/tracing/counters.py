"""Finds the numbers that count a loop's steps, says when a test of one will next change, and moves them on.

Steps are skipped without the job's knowledge, so its own variables fall behind. They are never written to. In their
place, each comparison that reads a counter is handed the value that it would have had by now.
"""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

_MOST_BOUNDS = 256
_MOST_CROSSINGS = 4
"""A bound that moves on each time it is met, as in `step >= next_evaluation`, is followed so many times."""

Snapshot = Mapping["Counter", float]
"""The value of every counter at one time."""
Rates = Mapping["Counter", float]
"""By how much each counter that moves does so in one cycle of the loop."""


class Relation(Enum):
    BOUND = auto()
    """`step >= 1000`, `epoch == 3` and the like."""
    MEMBER = auto()
    """`epoch in milestones`."""
    TABLE = auto()
    """`table[index]`. Only a script's jump hears of this and the next two."""
    REMAINDER = auto()
    """`step % every` outside a comparison."""
    QUOTIENT = auto()
    """`step // per_epoch`, which moves in stairs."""
    PERIOD = auto()
    """`step % 16 == 0`. Its operands are the counter, the period and the remainder."""


@dataclass(eq=False)
class Comparison:
    """One comparison in the source."""

    line: str
    scope: str
    """The function that it is in."""
    relation: Relation
    holds_if_equal: bool = False
    operands: list["Operand"] = field(default_factory=list)

    def add_operand(self, text: str) -> "Operand":
        self.operands.append(Operand(self, len(self.operands), f"{self.scope} {text}"))
        return self.operands[-1]


class Operand(NamedTuple):
    comparison: Comparison
    number: int
    name: str
    """Operands that are spelt alike in one function are one counter."""


@dataclass(eq=False)
class Counter:
    """Any number that a comparison reads. Most turn out not to move."""

    seen: float
    """What the job's own code last gave."""
    in_model: bool
    offset: float = 0
    """What it lacks for the steps that were skipped."""
    latest_skip: float = 0
    stride: float = 1
    """By how much it last changed."""

    @property
    def value(self) -> float:
        return self.seen + self.offset

    def see(self, value: float) -> None:
        change = value - self.seen
        if self.latest_skip and change / self.latest_skip >= 1:  # the variable of a loop that was really moved on
            self.offset, self.latest_skip = self.offset - self.latest_skip, 0
        elif change * self.offset < 0:  # it starts again, as an epoch's index does
            self.offset = self.latest_skip = 0
        elif change:
            self.stride = change
        self.seen = value


@dataclass(eq=False)
class Test:
    """What a comparison has met in this pass."""

    comparison: Comparison
    counters: dict[int, Counter] = field(default_factory=dict)
    values: dict[int, set[float]] = field(default_factory=dict)
    """Those of each operand. A module's `step > self.start` has a bound for each instance."""
    visits: int = 0
    """How often its rare side was traced in a steady loop."""

    def bounds(self, rates: Rates) -> Iterator[tuple[Counter, float]]:
        """Each moving operand, with each fixed value that it is compared with."""
        for number, counter in self.counters.items():
            for other in (number - 1, number + 1) if counter in rates else ():
                if self.counters.get(other) not in rates:
                    yield from ((counter, bound) for bound in self.values.get(other, ()))

    @property
    def period_and_remainder(self) -> tuple[int, int] | None:
        if self.comparison.relation is not Relation.PERIOD or not {0, 1} <= self.counters.keys():
            return None
        period, remainder = self.counters[1].seen, self.counters[2].seen if 2 in self.counters else 0
        whole = all(isinstance(number, int) for number in (self.counters[0].seen, period, remainder))
        return (int(period), int(remainder) % int(period)) if whole and period > 0 else None


class Counters:
    def __init__(self) -> None:
        self._counters: dict[str, Counter] = {}
        self.tests: dict[Comparison, Test] = {}
        self.hits: set[Test] = set()
        """The periodic tests whose remainder has come up since this was last cleared."""

    def read(self, operand: Operand, value: Any, *, in_model: bool = False) -> Any:
        """Takes note of an operand, and gives what the comparison should see."""
        comparison = operand.comparison
        if comparison.relation is Relation.MEMBER and operand.number:
            if isinstance(value, list | tuple | set | frozenset | dict | range) and len(value) <= _MOST_BOUNDS:
                self._test(comparison).values[operand.number] = {each for each in value if type(each) in (int, float)}
            return value
        plain = _plain_number(value)
        if plain is None:
            return value
        counter = self._counters.get(operand.name) or self._counters.setdefault(operand.name, Counter(plain, in_model))
        counter.see(plain)
        test = self._test(comparison)
        test.counters[operand.number] = counter
        if len(values := test.values.setdefault(operand.number, set())) < _MOST_BOUNDS:
            values.add(counter.value)
        if operand.number == 2 and (rule := test.period_and_remainder) and test.counters[0].value % rule[0] == rule[1]:
            self.hits.add(test)
        return value + counter.offset if counter.offset else value

    def _test(self, comparison: Comparison) -> Test:
        return self.tests.get(comparison) or self.tests.setdefault(comparison, Test(comparison))

    def snapshot(self) -> Snapshot:
        return {counter: counter.value for counter in self._counters.values()}

    def advance(self, rates: Rates, cycles: int) -> None:
        for counter, rate in rates.items():
            counter.latest_skip = rate * cycles
            counter.offset += counter.latest_skip

    def cycles_until_change(self, rates: Rates) -> float:
        """How many cycles lie before the next step at which some comparison does what has not been traced yet."""
        return min((cycles for cycles, _ in self.coming(rates)), default=math.inf)

    def coming(self, rates: Rates) -> Iterator[tuple[float, Test]]:
        for test in self.tests.values():
            if test.comparison.relation is not Relation.PERIOD:
                for counter, bound in test.bounds(rates) if test.visits < _MOST_CROSSINGS else ():
                    if 0 <= (cycles := (bound - counter.value) / rates[counter]) < math.inf:
                        yield cycles, test
            elif not test.visits and (rule := test.period_and_remainder) and (counter := test.counters[0]) in rates:
                distance = _distance_to_remainder(counter, *rule)
                if distance is not None:
                    yield distance / abs(rates[counter]), test

    def crossed(self, rates: Rates, before: Snapshot) -> list[Test]:
        """The comparisons whose counter has passed its bound since a snapshot."""
        return [
            test
            for test in self.tests.values()
            if test.comparison.relation is not Relation.PERIOD
            and any(
                counter in before
                and 0 <= (bound - before[counter]) / rates[counter] < (counter.value - before[counter]) / rates[counter]
                for counter, bound in test.bounds(rates)
            )
        ]


def rates_of(snapshots: Sequence[Snapshot]) -> Rates:
    """The counters that moved alike between each of these snapshots and the next.

    Outside a model, a number that rose each time counts too, at its mean rate: tokens seen, or the time of day. Inside
    one it would more likely be the length of a sorted batch.
    """
    rates = {}
    for counter in snapshots[-1] if len(snapshots) > 1 else ():
        if all(counter in snapshot for snapshot in snapshots):
            changes = [later[counter] - earlier[counter] for earlier, later in pairwise(snapshots)]
            if changes[0] and math.isfinite(changes[0]) and all(math.isclose(each, changes[0]) for each in changes):
                rates[counter] = changes[0]
            elif not counter.in_model and all(0 < each < math.inf for each in changes):
                rates[counter] = type(changes[0])(sum(changes) / len(changes))
    return rates


def period_in_cycles(test: Test, rates: Rates) -> int | None:
    """After how many whole cycles a periodic comparison repeats itself. None if it is not one, or its counter rests."""
    rule = test.period_and_remainder
    if rule is None or test.counters[0] not in rates:
        return None
    return (rule[0] / Fraction(abs(rates[test.counters[0]]))).numerator


def _plain_number(value: Any) -> float | None:
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    return int(value) if type(value).__module__ == "numpy" and isinstance(value, numbers.Integral) else None


def _distance_to_remainder(counter: Counter, period: int, remainder: int) -> float | None:
    """By how much a counter must move until it next leaves this remainder, if it ever will."""
    stride, wanted = int(counter.stride), int(remainder - counter.value) % period
    common = math.gcd(stride, period)
    if not stride or wanted % common:
        return None
    strides = wanted // common * pow(stride // common, -1, period // common) % (period // common)
    return abs(stride) * (strides or period // common)
