"""Learns how each number moves from one cycle of a loop to the next, and says where it will be some cycles on."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

_REMEMBERED = 5
_RESTARTS = 4
"""So many restarts at one height give a number a period."""
_CHANGES_REMEMBERED, _OFTEN = 12, 4
_UNEVEN = 1.5


class Motion(NamedTuple):
    step: float = 0
    ratio: float = 1
    """For a number that decays or grows by a factor. It then has no `step`."""

    def after(self, value: float, cycles: float) -> float:
        if self.ratio == 1:
            return value + self.step * cycles
        return value * math.exp(min(math.log(self.ratio) * cycles, 500))

    def cycles_to(self, value: float, bound: float) -> float:
        """The cycles until a value reaches the bound, or infinity if it never does."""
        if self.ratio != 1:
            cycles = math.log(bound / value) / math.log(self.ratio) if value * bound > 0 else -1
        else:
            cycles = (bound - value) / self.step if self.step else -1
        return cycles if cycles >= 0 else math.inf


STILL = Motion()


def _is_unsettled(steps: list[float]) -> bool:
    """Whether a number's rate is not yet clear.

    For two cycles after a run of equal steps ends, it cannot be told whether that was once or for good.
    """
    same = [_are_equal(*pair) for pair in pairwise(steps[-4:])]
    return not same or (not same[-1] and (len(same) == 1 or any(same)))


def _are_equal(step: float, other: float) -> bool:
    """Whether two steps are equal but for rounding, since a rate may be worked out anew from each step's number."""
    return math.isclose(step, other, rel_tol=1e-6)


class Rates:
    def __init__(self, patience: Callable[[Any], float]) -> None:
        """`patience` gives, for a number, the cycles for which it may put jumps off while its rate is not clear."""
        self._patience = patience
        self.waits = Counter[Hashable]()
        """For each number, the cycles in which its rate was not clear."""
        self._moves: dict[Hashable, deque[tuple[float, float]]] = defaultdict(partial(deque, maxlen=_REMEMBERED))
        """The latest moves of each number that has changed at some time."""
        self._still: set[Hashable] = set()
        self._rises: dict[Hashable, deque[bool]] = defaultdict(partial(deque, maxlen=_CHANGES_REMEMBERED))
        self._falls: dict[Hashable, deque[tuple[float, float]]] = defaultdict(partial(deque, maxlen=_RESTARTS))
        self.without_rate: set[Hashable] = set()
        """The numbers that go round or go up and down in an inner loop, and so have no rate in this one."""

    def learn(self, before: Mapping[Hashable, float], after: Mapping[Hashable, float], *, jumped: int) -> list[Any]:
        """Takes one cycle, and gives the numbers that have only just begun to move, or have left their usual rate.

        After `jumped` cycles, a number that is worked out from others leaps. That says nothing of an even rate, but it
        keeps a drift up to date, as that of a root or a logarithm.
        """
        unsettled = []
        for key, value in after.items():
            old = before.get(key)
            if old is None or not math.isfinite(old + value):
                continue
            if key not in self._moves and old == value:
                self._still.add(key)
                continue
            if not (jumped and old != value and len(self._moves.get(key, ())) > 1):
                self._note_move(key, old, value)
            elif self._has_drifted_along(key, old, value):
                self._note_move(key, value - (value - old) / (jumped + 1), value)
            if _is_unsettled([new - old for old, new in self._moves[key]]) and not self._is_noise(key):
                self.waits[key] += 1
                if self.waits[key] <= self._patience(key):
                    unsettled.append(key)
        return unsettled

    def _has_drifted_along(self, key: Hashable, old: float, new: float) -> bool:
        is_smooth = type(new) is float and self.of(key) is None and self.drift(key) * (new - old) > 0
        return is_smooth and not self.is_behind(key, old, new)

    def _note_move(self, key: Hashable, old: float, new: float) -> None:
        if new < old:
            self._falls[key].append((old, new))
            if self.period(key):
                return
        if new != old:
            self._rises[key].append(new > old)
        self._moves[key].append((old, new))

    def _is_noise(self, key: Hashable) -> bool:
        """Whether it has often gone both up and down of late, as a sample's length does."""
        rises = self._rises.get(key, ())
        return key in self.without_rate or _OFTEN <= sum(rises) <= len(rises) - _OFTEN

    @property
    def noise(self) -> list[Hashable]:
        return list(filter(self._is_noise, self._rises))

    def period(self, key: Hashable) -> int:
        """The cycles between the restarts of a number that rises steadily and always starts again at one height, or 0.

        A place in a file of tokens does so.
        """
        highs = [old for old, _ in self._falls.get(key, ())]
        motion = self.of(key) if len(highs) == _RESTARTS else None
        if motion is None or motion.step <= 0 or max(highs) - min(highs) >= motion.step:
            return 0
        return int((max(highs) - min(new for _, new in self._falls[key])) // motion.step) + 1

    def restarts(self, before: Mapping[Hashable, float], after: Mapping[Hashable, float]) -> list[Hashable]:
        """The numbers with a period that have started again between these two times."""
        return [
            key for key in self._falls if after.get(key, math.inf) < before.get(key, -math.inf) and self.period(key)
        ]

    def carried(self, key: Hashable, value: float, motion: Motion, cycles: int) -> float:
        """Where a number is so many cycles on."""
        target, period = motion.after(value, cycles), self.period(key)
        if not period or target <= (high := max(old for old, _ in self._falls[key])):
            return target
        target -= math.ceil((target - high) / (period * motion.step)) * period * motion.step
        return target if target >= min(new for _, new in self._falls[key]) else value

    def is_mostly_still(self, key: Hashable) -> bool:
        """Whether it stood still in most of the latest cycles."""
        moves = self._moves.get(key, ())
        return 2 * sum(old == new for old, new in moves) > len(moves)

    def goes_one_way(self, key: Hashable) -> bool:
        return len(set(self._rises.get(key, ()))) == 1

    def keeps_its_way(self, key: Hashable) -> bool:
        """Whether it goes one way, or has risen by the same amount of late, as after a restart."""
        steps = [new - old for old, new in self._moves.get(key, ())][-2:]
        return self.goes_one_way(key) or (len(steps) == 2 and steps[0] == steps[1] > 0)

    def is_a_count(self, key: Hashable) -> bool:
        """Whether it has moved by about as much in each cycle."""
        steps = [abs(new - old) for old, new in self._moves.get(key, ())]
        return len(steps) > 1 and self.goes_one_way(key) and max(steps) <= _UNEVEN * min(steps)

    def knows(self, key: Hashable) -> bool:
        """Whether it has been seen in two cycles in a row."""
        return key in self._moves or key in self._still

    def has_gone_round(self, key: Hashable) -> bool:
        """Whether it has risen and fallen again, so that it has had the values that it can have."""
        return len(self._falls.get(key, ())) > 1 and any(self._rises[key])

    def is_behind(self, key: Hashable, before: float, after: float) -> bool:
        """Whether a number has moved over a jump and a cycle only as far as it does in one cycle."""
        motion = self.of(key)
        if motion is not None:
            return motion != STILL and math.isclose(after, motion.after(before, 1), rel_tol=1e-9)
        old, new = self._moves[key][-1]
        return len(self._moves[key]) > 1 and bool(self.drift(key)) and 0.5 < (after - before) / (new - old) < 2

    @property
    def moved(self) -> list[Hashable]:
        return list(self._moves)

    def of(self, key: Hashable) -> Motion | None:
        """A number's motion, or None if it moves in no way that can be carried forward."""
        if key not in self._moves:
            return STILL
        moves = self._moves[key]
        steps = [new - old for old, new in moves]
        if len(steps) < 2 or self._is_noise(key):
            return None
        if _are_equal(*steps[-2:]):
            return Motion(steps[-1])
        usual, count = Counter(steps).most_common(1)[0]
        if count > _REMEMBERED // 2:
            return Motion(usual)
        if type(moves[-1][1]) is int:  # tokens seen, for example
            return Motion(sum(steps) / len(steps)) if min(steps) > 0 else None
        ratios = [new / old if old * new > 0 else math.nan for old, new in list(moves)[-2:]]
        return Motion(ratio=ratios[1]) if math.isclose(*ratios, rel_tol=1e-9) else None

    def drift(self, key: Hashable) -> float:
        """The mean step of a number that has moved one way in every cycle, and else 0."""
        steps = [new - old for old, new in self._moves.get(key, ())]
        is_one_way = steps and (min(steps) > 0 or max(steps) < 0) and not self._is_noise(key)
        return sum(steps) / len(steps) if is_one_way else 0
