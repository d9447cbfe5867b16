"""Finds the code, such as `rank == 3`, `rank // 4` or `sizes[rank]`, that may single out a rank which is not traced.

A rank is a plain number, so any that is always 0 may be one. Rank 1's short pass rules out those that it meets.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from oomcheck.locations import is_users
from oomcheck.tracing.comparisons import Comparison, Operand, Relation

_MOST_MEMBERS = 16
_MOST_GROUPS = 4
"""Of more groups of ranks than this, the last stands for all, as for the machines that `rank // 8` counts."""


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

    def note_lookup(self, use: Comparison, table: Any, index: Any) -> None:
        if self._values.get(Operand(use, 0), 0) is not None:
            self.note(Operand(use, 0), index)
            is_by_rank = type(table) is dict and len(table) <= _MOST_MEMBERS
            self.note(Operand(use, 1), [table.get(rank) for rank in range(len(table))] if is_by_rank else table)

    def ranks(self, count: int) -> dict[str, int]:
        """The ranks, of so many, for which such code would turn out otherwise, each by its line, sides and number."""
        tests: dict[Comparison, list[Any]] = defaultdict(list)
        for operand, value in self._values.items():
            tests[operand.comparison].append(value)
        return {
            f"{comparison.line} {sides} {rank}": rank
            for comparison, sides in tests.items()
            if None not in sides and is_users(comparison.line)
            for rank in _others(comparison, sides, count)
            if 0 < rank < count
        }


def _others(comparison: Comparison, sides: list[Any], count: int) -> Iterator[int]:
    """The ranks for which a test, a quotient or a lookup would turn out otherwise, if its 0 is the rank.

    A test against 0 parts the first rank from all others, and for those rank 1 stands.
    """
    if comparison.relation is Relation.MEMBER and sides[0] == 0 and type(sides[-1]) is tuple:
        if 0 not in sides[-1]:
            yield from sides[-1]
    elif comparison.relation is Relation.TABLE and sides[0] == 0 and type(sides[-1]) is tuple:
        yield from _with_other_entries(sides[-1]) if len(sides[-1]) == count else ()
    elif tuple in map(type, sides):
        return
    elif comparison.relation is Relation.PERIOD and sides[0] == 0:
        yield sides[-1]
    elif comparison.relation is Relation.QUOTIENT and sides[0] == 0 and sides[-1] > 1:
        firsts = range(sides[-1], count, sides[-1])
        yield from firsts if len(firsts) < _MOST_GROUPS else firsts[-1:]
    elif comparison.relation is Relation.BOUND and len(sides) == 2 and 0 in sides and 0 < sum(sides) < count:
        yield sum(sides) if comparison.is_equality else count - 1


def _with_other_entries(table: Sequence[int]) -> list[int]:
    """The first rank with each entry. Of many entries the least and the most count, and of a row of cards none."""
    if list(table) == list(range(table[0], table[0] + len(table))):
        return []
    entries = set(table)
    return [table.index(each) for each in (entries if len(entries) <= _MOST_GROUPS else (min(table), max(table)))]
