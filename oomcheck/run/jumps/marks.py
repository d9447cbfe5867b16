"""Has a jump land wherever a count reaches a number that the script names.

Such a number may be where something happens that no watched comparison shows, as in `sizes.get(step)`, `match step`,
`bisect(milestones, step)`, or `epoch == 70` after `epoch = step // 1000`.
"""

import bisect
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple


class Count(NamedTuple):
    """A variable or a quotient that rises."""

    key: Hashable
    value: float
    step: float


class Marks:
    def __init__(self) -> None:
        self._marks: list[int] = []
        self._passed: dict[Hashable, float] = {}
        """How far each count has been. One that starts again in each epoch meets each mark only once."""

    def update(self, numbers: Iterable[int]) -> None:
        self._marks = sorted(set(numbers))

    def until_next(self, count: Count) -> float:
        """The cycles before it reaches a mark. The script may have counted on already, so it stays for one more."""
        passed = self._passed[count.key] = max(self._passed.get(count.key, -math.inf), count.value - count.step)
        at = bisect.bisect_right(self._marks, passed)
        return (self._marks[at] - count.value) / count.step if at < len(self._marks) else math.inf
