"""Notices a plateau that only the made-up values cause, where a score has lost its mark on the way to its test.

That happens in a DataFrame, or in an array or a host tensor of the script's own. Made-up values are the same each
time, so the score ties with the best so far or never reaches its target, and that would hide a part of the run.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from oomcheck.meta.unknowns import Unknowns
from oomcheck.meta.values.choices import decide
from oomcheck.meta.values.reading import USUAL_FLOAT
from oomcheck.tracing.comparisons import Comparison, Operand
from oomcheck.tracing.variables.measures import number_in

_KINDS = frozenset({float, np.float32, np.float64, Tensor})
_TIE = 0.02
"""An early stop often asks for a small gain over the best score."""


class _Visit(NamedTuple):
    sides: list[Any]
    guesses: int


class _Tied:
    """Takes the place of a test's right side, and has the test decided as a branch on an unknown value."""

    __array_ufunc__ = None  # so that NumPy leaves the comparison to it

    def __init__(self, value: Any) -> None:
        self.value = value


def _branching(relation: Callable[[Any, Any], Any]) -> Callable[[_Tied, Any], bool]:
    return lambda tied, other: decide(bool(relation(tied.value, other)))


for _relation in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
    setattr(_Tied, f"__{_relation.__name__}__", _branching(_relation))


class Plateaus:
    def __init__(self, unknowns: Unknowns) -> None:
        self._unknowns = unknowns
        self._left: dict[Comparison, Any] = {}
        self._latest: dict[Comparison, _Visit] = {}

    def read(self, operand: Operand, value: Any) -> Any:
        """Takes a side of a bound in the user's code, and gives what is to be compared in its place."""
        test = operand.comparison
        is_score = (type(value) in _KINDS and number_in(value) is not None) or (type(value) is int and not value)
        if not operand.number:
            self._left[test] = value if is_score else None
            return value
        if not is_score or (left := self._left.get(test)) is None:
            return value
        before, now = self._latest.get(test), _Visit([left, value], self._unknowns.guess_count)
        self._latest[test] = now
        return _Tied(value) if before and _is_plateau(test, before, now) else value


def _is_plateau(test: Comparison, before: _Visit, now: _Visit) -> bool:
    """Whether a side was worked out anew after further guesses, is exactly what it was, and looks made up.

    It does if it ties with another variable, or is one of NumPy's numbers with the very value of a made-up loss.
    """
    left, right = (number_in(side) or 0 for side in now.sides)
    pairs = zip(before.sides, now.sides, strict=True)
    repeated = [new for old, new in pairs if new is not old and number_in(new) == number_in(old)]
    ties = bool(repeated) and not test.has_literal and math.isclose(left, right, rel_tol=_TIE)
    is_a_loss = any(isinstance(each, np.floating) and each == USUAL_FLOAT for each in repeated)
    return now.guesses != before.guesses and (ties or is_a_loss)
