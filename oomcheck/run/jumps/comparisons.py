"""What the watched comparisons met in one cycle of a loop, and after how many more each will turn out otherwise."""

import functools
import math
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from oomcheck.locations import is_users
from oomcheck.meta.state import current
from oomcheck.run.jumps.formula_inputs import frozen
from oomcheck.run.jumps.formula_turns import cycles_to_turn
from oomcheck.run.jumps.marks import Count
from oomcheck.run.jumps.members import Members
from oomcheck.run.jumps.rates import STILL, Motion, Rates
from oomcheck.run.jumps.stairs import Stairs
from oomcheck.run.jumps.tables import Tables, indexed_by, is_dataset, is_table
from oomcheck.tracing.comparisons import DIVISIONS, Comparison, Operand, Relation
from oomcheck.tracing.sample_tables import SampleTables
from oomcheck.tracing.variables.measures import number_in

_MOST_TIMES = 32
_NO_EVEN_TURNS = (Relation.QUOTIENT, Relation.FORMULA)
_PERIODIC = (Relation.PERIOD, Relation.REMAINDER)


class Side(NamedTuple):
    """One operand of a comparison, at one of the times that the comparison is made in a cycle."""

    comparison: Comparison
    time: int
    number: int
    is_sample: bool = False
    """Whether only some of the times are known, so that this one may come at another place in each cycle."""


class Turn(NamedTuple):
    comparison: Comparison
    cycles: float
    """From the cycle that was seen to the one in which it turns."""
    period: float = 0
    """In cycles, for a test such as `step % 500 == 0`."""


class Comparisons:
    def __init__(self, *, has_gaps: bool = False) -> None:
        self._made: dict[Comparison, list[list[Any]]] = {}
        self._of_samples: set[Comparison] = set()
        self.reads_a_dataset = False
        self.has_gaps = has_gaps
        """Whether an inner loop has jumped in this cycle or an earlier one. A side would else keep changing its key."""

    def note_lookup(self, use: Comparison, table: Any, index: Any, tables: Tables) -> None:
        """Records a lookup in a long table as a comparison, with the index first."""
        index = number_in(index)
        table = indexed_by(table)
        self.reads_a_dataset |= type(index) is int and is_dataset(table)
        is_long = type(index) is int and is_table(table) and len(table) > _MOST_TIMES
        if is_long and len(times := self._made.setdefault(use, [])) < _MOST_TIMES:
            times.append([index, functools.partial(tables.until_record, table, index)])
            if current().part(SampleTables).leads_to_samples(table, index):
                self._of_samples.add(use)

    def note(self, operand: Operand, value: Any) -> None:
        comparison, seen = operand.comparison, number_in(value)
        times = self._made.setdefault(comparison, [])
        seen = frozen(value) if comparison.formula and seen is None else seen
        if not operand.number:
            is_wanted = type(seen) is int or comparison.relation not in DIVISIONS
            if is_wanted and len(times) < _MOST_TIMES:
                times.append([Members.among(value, operand) or seen])
        elif times and len(times[-1]) == operand.number:
            times[-1].append(Members.among(value, operand) or seen)
            if comparison.relation is Relation.REMAINDER:  # it is taken as a test against 0
                times[-1].append(0)

    def values(self) -> dict[Hashable, float]:
        return {
            self._side(comparison, time, number): value
            for comparison, times in self._made.items()
            for time, sides in enumerate(times)
            for number, value in enumerate(sides)
            if type(value) is int or (type(value) is float and math.isfinite(value))
        }

    def _side(self, comparison: Comparison, time: int, number: int) -> Side:
        times = len(self._made[comparison])  # a test that is made once, as the loop's own is, has no gaps
        return Side(comparison, time, number, (self.has_gaps and times > 1) or times == _MOST_TIMES)

    def goes_through_samples(self, rates: Rates) -> bool:
        """Whether an index that rises evenly picks samples that have been measured, so that the largest is foreseen."""
        return any(rates.is_a_count(self._side(use, 0, 0)) for use in self._of_samples)

    def hits(self) -> set[Comparison]:
        """The periodic tests that came true."""
        return {each for each, times in self._made.items() if any(is_hit(each, sides) for sides in times)}

    def quotients(self, rates: Rates) -> Iterator[Count]:
        """The quotients by a fixed divisor that rise."""
        for comparison, times in self._made.items():
            pairs = enumerate(times) if comparison.relation is Relation.QUOTIENT else ()
            for time, (value, divisor) in ((time, sides) for time, sides in pairs if len(sides) == 2):
                moving, fixed = (self._side(comparison, time, number) for number in (0, 1))
                motion, is_fixed = rates.of(moving), rates.of(fixed) == STILL
                if motion and motion.step > 0 and is_fixed and divisor and divisor > 0:
                    yield Count(moving, value / divisor, motion.step / divisor)

    def turns(self, rates: Rates, *, with_restarts: bool) -> Iterator[Turn]:
        """The coming turns of the tests whose numbers move evenly.

        `with_restarts` takes a test of a number that keeps starting again for a periodic one.
        """
        for comparison, times in self._made.items():
            for time, sides in enumerate(() if comparison.relation in _NO_EVEN_TURNS else times):
                keys = [self._side(comparison, time, number) for number in range(len(sides))]
                is_sample = keys[0].is_sample
                # A library makes very many comparisons, as in a metric, and some of them go one way by chance.
                is_own = is_users(comparison.line)
                moves = rates.keeps_its_way if is_own else rates.is_a_count
                may_be_data = is_sample or (not is_own and float in map(type, sides))
                motions = [
                    STILL if may_be_data and not moves(key) else rates.of(key) or Motion(rates.drift(key))
                    for key in keys
                ]
                if any(motion != STILL for motion in motions):
                    period = max(map(rates.period, keys)) if with_restarts else 0
                    found = _turns(comparison, sides, motions, is_sample=is_sample)
                    yield from (turn._replace(period=turn.period or period) for turn in found)

    def formula_turns(self, rates: Rates, most: int) -> Iterator[Turn]:
        """The turns within so many cycles of the tests that have to be tried on each cycle."""
        for comparison, times in self._made.items():
            if not (comparison.formula and times):
                continue
            is_sample = self._side(comparison, 0, 0).is_sample
            for time, inputs in enumerate(times[:1] if is_sample else times):
                found = [rates.of(self._side(comparison, time, number)) for number in range(len(inputs))]
                if len(motions := [each for each in found if each is not None]) == len(comparison.operands):
                    cycles = cycles_to_turn(comparison.formula, inputs, motions, most, is_sample=is_sample)
                    if math.isfinite(cycles):
                        yield Turn(comparison, cycles)

    def slow_turns(self, rates: Rates, stairs: Stairs) -> Iterator[Turn]:
        """The turns of the tests with a number that moves only once in many cycles."""
        for key, stair in stairs.learned.items():
            if type(key) is not Side or key.is_sample or key.comparison.relation in _NO_EVEN_TURNS:
                continue
            if rates.of(key) in (STILL, None):
                for sides in self._made.get(key.comparison, [])[key.time : key.time + 1]:
                    motions = [Motion(stair.rise) if number == key.number else STILL for number in range(len(sides))]
                    for comparison, moves, period in _turns(key.comparison, sides, motions, is_sample=False):
                        yield Turn(comparison, stairs.cycles_to(stair, moves), stairs.period(stair, period))


def is_hit(comparison: Comparison, sides: list[Any]) -> bool:
    is_periodic = comparison.relation in _PERIODIC and len(sides) == 3 and None not in sides and sides[1]
    return bool(is_periodic and sides[0] % sides[1] == sides[2] % sides[1])


def _turns(comparison: Comparison, sides: list[Any], motions: list[Motion], *, is_sample: bool) -> Iterator[Turn]:
    """The coming turns of one comparison whose sides move so."""
    if comparison.relation is Relation.TABLE:
        if (step := motions[0].step) and math.isfinite(distance := sides[1](step < 0)):
            yield Turn(comparison, distance // abs(step))
    elif comparison.relation in _PERIODIC:
        if len(sides) == 3 and all(type(side) is int for side in sides) and sides[1] > 0 and int(motions[0].step):
            yield from _next_hit(comparison, sides, int(motions[0].step), is_sample=is_sample)
        elif len(sides) == 3 and type(sides[0]) is float and None not in sides and sides[1] > motions[0].step > 0:
            step = motions[0].step  # as of an epoch that is counted in fractions
            yield Turn(comparison, ((sides[2] - sides[0]) % sides[1] or sides[1]) / step, sides[1] / step)
    elif comparison.relation is Relation.MEMBER or Members in map(type, sides):
        for members, sought, motion in zip(sides, sides[::-1], motions[::-1], strict=True):
            if type(members) is Members and type(sought) in (int, float) and motion != STILL:
                cycles = min((motion.cycles_to(sought, each) for each in members.next_to(sought)), default=math.inf)
                if math.isfinite(cycles):
                    yield Turn(comparison, cycles)
    else:
        for (left, moves_left), (right, moves_right) in pairwise(zip(sides, motions, strict=True)):
            if left is None or right is None or not math.isfinite(left + right):
                continue
            if STILL in (moves_left, moves_right):
                cycles = min(moves_left.cycles_to(left, right), moves_right.cycles_to(right, left))
            else:
                cycles = Motion(moves_left.step - moves_right.step).cycles_to(left, right)
            if math.isfinite(cycles):
                yield Turn(comparison, cycles)


def _next_hit(comparison: Comparison, sides: list[int], step: int, *, is_sample: bool) -> Iterator[Turn]:
    """Solves `value + cycles * step = remainder`, modulo the period. With `is_sample`, other values came too."""
    value, period, remainder = sides
    common, distance = math.gcd(step, period), (remainder - value) % period
    cycles = period // common
    if is_sample and period > abs(step):
        yield Turn(comparison, distance / abs(step), period / abs(step))
    elif cycles > 1 and distance % common == 0:
        yield Turn(comparison, distance // common * pow(step // common, -1, cycles) % cycles or cycles, cycles)
