"""Makes a pass take the decisions of an earlier one, so that the two can be compared step by step.

The two passes of `time_loops.py` differ in the rounds that they run, and so in their costs and their guards.
"""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class Precedents:
    def __init__(self) -> None:
        self.earlier: Mapping[Hashable, Any] = {}
        self.taken: dict[Hashable, Any] = {}

    def follow(self, question: Hashable, own: T) -> T:
        """What the earlier pass answered. Where it was not asked, the pass's own answer."""
        self.taken[question] = answer = self.earlier.get(question, own)
        return answer  # type: ignore[no-any-return]
