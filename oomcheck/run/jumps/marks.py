"""Has a jump land wherever a count reaches a number that the script names.

Such a number may be where something happens that no watched comparison shows, as in `sizes.get(step)`, `match step`,
`bisect(milestones, step)`, or `epoch == 70` after `epoch = step // 1000`.
"""

import bisect
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from oomcheck.tracing.variables.paths import Path


class Count(NamedTuple):
    """A variable or a quotient that rises."""

    key: Hashable
    value: float
    step: float


class Marks:
    def __init__(self) -> None:
        self._listed: list[int] = []
        self._single: list[int] = []
        self._rare: dict[tuple[Hashable, ...], float] = {}
        self._bounds: list[int] = []
        self._tested: list[int] = []
        self._passed: dict[Hashable, float] = {}
        """How far each count has been. One that starts again in each epoch meets each mark only once."""

    def note_rare(self, operands: Mapping[tuple[Hashable, ...], float]) -> None:
        """Takes the operands, by test and side, of the tests that are made only now and then, and so foretell no turn.

        A fixed one is a mark if another side has moved.
        """
        moving = {key[:-1] for key, value in operands.items() if self._rare.get(key, value) != value}
        fixed = (value for key, value in operands.items() if key[:-1] in moving and self._rare.get(key) == value)
        if new := [value for value in fixed if type(value) is int]:
            self._bounds = sorted({*self._bounds, *new})
        self._rare.update(operands)

    def note_tested(self, fixed: Iterable[float]) -> None:
        """Takes the sides of the user's tests that stand still, as both do in `step // 1000 == 70` most of the time."""
        if new := {value for value in fixed if type(value) is int}.difference(self._tested):
            self._tested = sorted({*self._tested, *new})

    def update(self, listed: set[int], single: set[int]) -> None:
        """Takes the numbers that stand in the script's tables, and those that stand by themselves."""
        self._listed, self._single = sorted(listed), sorted(single)

    def until_next(self, count: Count, *, only_listed: bool) -> float:
        """The cycles before a count reaches a mark.

        The script may have counted on already, so a mark stays for one more.
        """
        passed = self._passed[count.key] = max(self._passed.get(count.key, -math.inf), count.value - count.step)
        # A test of a variable against a single number is watched anyway. That of a quotient is not.
        singles = self._single if not only_listed else [] if type(count.key) is Path else self._tested
        rows = self._bounds, self._listed, singles
        nearest = (row[at] for row in rows if (at := bisect.bisect(row, passed)) < len(row))
        return (min(nearest, default=math.inf) - count.value) / count.step
