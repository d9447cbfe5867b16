"""Keeps made-up values marked as unknown on their way through NumPy and the libraries that are built on it.

A score such as `accuracy_score(labels, predictions)` then notices a branch on it, as `loss.item()` does.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oomcheck.meta.call_sites import asked_by_user, current_line
from oomcheck.meta.state import current, slot
from oomcheck.meta.values.choices import decide
from oomcheck.meta.values.numbers import UnknownFloat, UnknownInteger, from_numpy, guessed_integer

_MOST_MARKED = 64
"""The last so many items of a list are marked. That is enough to tell the whole list by."""
_READERS = ("__getitem__", "item", "tolist", "argmax", "argmin", "dot", "max", "mean", "min", "std", "sum", "var")
TESTS_OF_FINITENESS = ("isfinite", "isinf", "isnan")
"""As `math` and NumPy name them. An unknown value is taken to be finite, so their results are known."""


class UnknownArray(np.ndarray):
    """NumPy gives this class to what is computed from it. The numbers that the user's code reads are unknown."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = True, /) -> Any:
        if array.ndim or not return_scalar:
            return array.view(np.ndarray if context and context[0].__name__ in TESTS_OF_FINITENESS else UnknownArray)
        scalar = array.view(np.ndarray)[()]
        return marked(scalar) if wants_marks() else scalar

    def all(self, *args: Any, **kwargs: Any) -> Any:
        return as_branch(_read(np.ndarray.all, self, *args, **kwargs), of_array=True)

    def any(self, *args: Any, **kwargs: Any) -> Any:
        return as_branch(_read(np.ndarray.any, self, *args, **kwargs), of_array=True)

    def __iter__(self) -> Iterator[Any]:
        return iter(_read(list, self)) if self.ndim == 1 else super().__iter__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _read(reader: Callable[..., Any], array: UnknownArray, /, *args: Any, **kwargs: Any) -> Any:
    """Runs one of NumPy's readers on an unknown array, and marks the result.

    A library gets plain numbers, since its own loops may end on them.
    """
    value = reader(np.asarray(array), *args, **kwargs)
    return marked(value, integers=True) if isinstance(value, np.ndarray) or wants_marks() else value


def wants_marks() -> bool:
    """Whether the user's own loop has made the call that is running, in a pass that marks its numbers."""
    tracing = slot.tracing
    return tracing is not None and tracing.is_steered and tracing.unknowns.marks_numbers and asked_by_user()


def as_branch(outcome: Any, *, of_array: bool) -> Any:
    """The result of a test of unknown values. If it is one truth value for the user's own loop, it is a branch."""
    if type(outcome) not in (bool, np.bool_) or not wants_marks():
        return outcome
    if of_array:
        current().unknowns.tests_of_arrays.add(current_line())
    return type(outcome)(decide(bool(outcome)))


def _reading(reader: Callable[..., Any]) -> Callable[..., Any]:
    return lambda array, *args, **kwargs: _read(reader, array, *args, **kwargs)


for _name in _READERS:
    setattr(UnknownArray, _name, _reading(getattr(np.ndarray, _name)))


def marked(value: Any, *, integers: bool = False) -> Any:
    """A value with its floats, NumPy's numbers and arrays made unknown.

    Plain ints may be lengths, so they are marked only with `integers`.
    """
    kind = type(value)
    if kind is np.ndarray:
        return value.view(UnknownArray)
    if kind is float or (kind is int and integers):
        return UnknownFloat(value) if kind is float else guessed_integer(value)
    if issubclass(kind, np.floating | np.integer):
        return from_numpy(value)
    if kind not in (list, tuple, dict):
        return value
    parts = list(value.values()) if kind is dict else value
    new = [*parts[:-_MOST_MARKED], *(marked(part, integers=integers) for part in parts[-_MOST_MARKED:])]
    if all(map(operator.is_, new, parts)):
        return value
    return dict(zip(value, new, strict=True)) if kind is dict else kind(new)


def marked_for_user(array: np.ndarray) -> np.ndarray:
    """What `Tensor.numpy` gives for made-up values."""
    return array.view(UnknownArray) if wants_marks() else array


def is_marked(value: Any) -> bool:
    """Whether a value is marked as unknown, and is no draw. A list, nested or not, is judged by its last item."""
    for _ in range(3):
        if type(value) in (list, tuple, deque) and value:
            value = value[-1]
    return type(value) is UnknownArray or (type(value) in (UnknownFloat, UnknownInteger) and not value.is_drawn)
