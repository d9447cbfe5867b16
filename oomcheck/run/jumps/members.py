"""A side of a comparison that holds many numbers, as in `step in milestones` or `(step >= milestones).sum()`."""

import functools
from collections import deque
from collections.abc import Set, ValuesView
from typing import Any

import numpy as np
from torch import Tensor

from oomcheck.meta.state import untraced
from oomcheck.tracing.comparisons import Operand, Relation
from oomcheck.tracing.variables.measures import is_array, plain

_FEW = 32
_CONTAINERS = (list, tuple, deque, dict, range, Set, ValuesView)


class Members:
    def __init__(self, container: Any) -> None:
        """A long container is searched only if the other side moves.

        A short one may hold tensors, and is let go at once.
        """
        is_short = type(container) is not range and len(container) <= _FEW
        self._container = _numbers_in(container) if is_short else container

    @classmethod
    def among(cls, value: Any, operand: Operand) -> "Members | None":
        """An operand's value as `Members`, or None if its comparison does not take it as many numbers."""
        relation = operand.comparison.relation
        if relation is Relation.MEMBER and operand.number and isinstance(value, _CONTAINERS):
            return cls(value)
        is_row = type(value) in (np.ndarray, Tensor) and is_array(value) and value.ndim == 1
        is_wanted = relation is Relation.MEMBER or (relation is Relation.BOUND and is_row and _holds_integers(value))
        return cls(value) if is_row and is_wanted else None

    @functools.cached_property
    def _sorted(self) -> np.ndarray:
        return np.sort(_numbers_in(self._container))

    def next_to(self, sought: float) -> list[float]:
        """The members that this number would reach first, going either way."""
        if type(numbers := self._container) is range:
            at = int(sought - numbers.start) // numbers.step
            return list(numbers[max(at - 1, 0) : max(at + 2, 1)] or numbers[-1:])
        at = int(np.searchsorted(self._sorted, sought))
        return list(self._sorted[max(at - 1, 0) : at + 1].tolist())


def _holds_integers(row: Any) -> bool:
    return not row.is_floating_point() if isinstance(row, Tensor) else row.dtype.kind in "iu"


def _numbers_in(container: Any) -> list[float]:
    if isinstance(container, np.ndarray | Tensor):
        with untraced():
            container = container.tolist()
    return [number for each in container if (number := plain(each)) is not None]
