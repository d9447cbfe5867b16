"""The comparisons in rewritten source, and the other uses of a number that a jump has to hear of."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from oomcheck.tracing.formulas import UnevenTest


class Relation(Enum):
    BOUND = auto()
    """`step >= 1000`, `epoch == 3` and the like."""
    MEMBER = auto()
    """`epoch in milestones`."""
    TABLE = auto()
    """`table[index]`."""
    REMAINDER = auto()
    """`step % every` outside a comparison."""
    QUOTIENT = auto()
    """`step // per_epoch`, which moves in stairs."""
    PERIOD = auto()
    """`step % 16 == 0`. Its operands are the counter, the period and the remainder."""
    FORMULA = auto()
    """`step & (step - 1) == 0`. Its operands are the inputs of its `formula`."""


DIVISIONS = (Relation.REMAINDER, Relation.QUOTIENT)
TESTS = (Relation.BOUND, Relation.MEMBER, Relation.PERIOD)


@dataclass(eq=False)
class Comparison:
    """One comparison in the source."""

    line: str
    relation: Relation
    holds_if_equal: bool = False
    is_equality: bool = False
    """Whether it is written with `==` or `!=`."""
    is_users_bound: bool = False
    """Whether it is a bound with two sides in the user's code."""
    has_literal: bool = False
    """Whether a side is written as a number."""
    formula: UnevenTest | None = None
    operands: list["Operand"] = field(default_factory=list)

    def add_operand(self) -> "Operand":
        self.operands.append(Operand(self, len(self.operands)))
        return self.operands[-1]


class Operand(NamedTuple):
    comparison: Comparison
    number: int
