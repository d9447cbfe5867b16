"""Finds the tests, such as `rank == 3`, that may single out a rank which is not traced.

A rank is a plain number, so any side that is always 0 may be one. Rank 1's short pass rules out those that it meets.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from oomcheck.locations import is_users
from oomcheck.tracing.comparisons import Comparison, Operand, Relation

_MOST_MEMBERS = 16


class FixedTests:
    def __init__(self) -> None:
        self._values: dict[Operand, Any] = {}
        """The one value of each operand. None if it has had several, or one that is no integer."""

    def note(self, operand: Operand, value: Any) -> None:
        if type(value) is not int:
            is_few = type(value) in (list, tuple, set, frozenset, range) and len(value) <= _MOST_MEMBERS
            value = tuple(value) if is_few and set(map(type, value)) == {int} else None
        if self._values.setdefault(operand, value) != value:
            self._values[operand] = None

    def ranks(self, count: int) -> dict[str, int]:
        """For each such test, by its line and sides, one of so many ranks for which it would turn out otherwise."""
        tests: dict[Comparison, list[Any]] = defaultdict(list)
        for operand, value in self._values.items():
            tests[operand.comparison].append(value)
        return {
            f"{comparison.line} {sides}": rank
            for comparison, sides in tests.items()
            if None not in sides and is_users(comparison.line)
            for rank in _others(comparison, sides, count)
            if 0 < rank < count
        }


def _others(comparison: Comparison, sides: list[Any], count: int) -> Iterator[int]:
    """The ranks for which a test would turn out otherwise, if its 0 is the rank.

    A test against 0 parts the first rank from all others, and for those rank 1 stands.
    """
    if comparison.relation is Relation.MEMBER and sides[0] == 0 and type(sides[-1]) is tuple:
        if 0 not in sides[-1]:
            yield from sides[-1]
    elif tuple in map(type, sides):
        return
    elif comparison.relation is Relation.PERIOD and sides[0] == 0:
        yield sides[-1]
    elif comparison.relation is Relation.BOUND and len(sides) == 2 and 0 in sides and 0 < sum(sides) < count:
        yield sum(sides) if comparison.is_equality else count - 1
