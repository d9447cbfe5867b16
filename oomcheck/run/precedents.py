"""Makes a pass take the decisions of an earlier one, so that the two can be compared step by step.

The two passes of `time_loops.py` differ in the rounds that they run, and so in their costs and their guards.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Precedents:
    def __init__(self) -> None:
        self.earlier: Sequence[Any] = ()
        self.taken: list[Any] = []

    def follow(self, own: T) -> T:
        """What the earlier pass decided at this point. Where it had none, the pass's own decision."""
        self.taken.append(self.earlier[len(self.taken)] if len(self.taken) < len(self.earlier) else own)
        return self.taken[-1]  # type: ignore[no-any-return]
