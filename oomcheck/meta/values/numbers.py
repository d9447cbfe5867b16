"""Python numbers that stand for a value which cannot be known, and notice when the job's path depends on them."""

import dis
import math
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

import numpy as np

from oomcheck.guesses import stated
from oomcheck.meta.call_sites import asked_by_user, current_instruction, current_line, is_foreign
from oomcheck.meta.state import current, slot
from oomcheck.meta.symbolic.algebra import GUESS
from oomcheck.meta.symbolic.sizes import Size
from oomcheck.meta.values.choices import decide

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_TESTS = dis.opmap["COMPARE_OP"], dis.opmap["CONTAINS_OP"]
_NUMPYS_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_SHIFTS = ("__add__", "__radd__", "__sub__")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


def guessed_integer(usual: int) -> Size:
    """What stands for an unknown integer: the user's bound for this line, or a number that shows where it ends up.

    That is a symbol, except in a script's own loop, which may hand it to anything.
    """
    tracing, line = current(), current_line()
    if (bound := tracing.unknowns.bound_at(line)) is not None:
        tracing.guess(stated(f"The number that the code at {line} reads is taken at its bound."))
        return bound
    value = usual + (tracing.unknowns.guess_offset if tracing.started else 0)
    if tracing.is_steered:
        return UnknownInteger.read_at(line, value)
    return tracing.algebra.symbol(f"{GUESS}{value} {line}", value).value if tracing.started else value


def _whole(number: Any, usual: int) -> Any:
    """The integer that an unknown float is rounded to."""
    return usual if number.is_drawn else guessed_integer(usual)


def as_drawn(value: Any) -> Any:
    """Marks a random number of the script's own loop. A test of it is a branch, but a size from it is real."""
    if not isinstance(number := UnknownFloat().derived(value), _Unknown):
        return value
    number.is_drawn = True
    return number


def truncated(number: float) -> int:
    """`int` of an unknown float. In a script's own loop it stays unknown, where `int` would give a plain one."""
    guessed = _whole(number, float.__int__(number))
    return guessed if type(guessed) is UnknownInteger else int(guessed)


def from_numpy(scalar: np.generic) -> Any:
    """The unknown number that stands for one of NumPy's."""
    value = scalar.item()
    number = guessed_integer(value) if type(value) is int else UnknownFloat(value)
    if isinstance(number, _Unknown):
        number.scalar = np.array(number.real).astype(scalar.dtype)[()]  # a pass may move the guess
    return number


def _asked_by_job() -> bool:
    """Whether the caller of the calling function is code of the user's or of a library's other than torch."""
    return slot.tracing is not None and is_foreign(sys._getframe(2).f_code.co_filename)


class _Float(float):
    __hash__ = float.__hash__

    def __reduce__(self) -> Any:
        return float, (float.__float__(self),)


class _Unknown:
    scalar: Any = None
    """The NumPy number that it stands for, if any. It then has that one's attributes and arithmetic."""
    is_drawn = False
    """Whether it follows only from random draws, whose ends have been tried."""
    found_equal: Any = None
    """The number that a test has found it to equal. A search must then find it too, as `index` does after `in`."""

    def __getattr__(self, name: str) -> Any:
        if self.scalar is None or name.startswith("__"):
            raise AttributeError(name)
        if not callable(found := getattr(self.scalar, name)):
            return found
        return lambda *args, **kwargs: self.derived(found(*args, **kwargs))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """Runs one of NumPy's functions on the plain number. A comparison by the user's code is a branch."""
        result = getattr(ufunc, method)(*map(as_plain, inputs), **kwargs)
        is_test = ufunc in _NUMPYS_COMPARISONS and type(result) is np.bool_
        return np.bool_(decide(bool(result))) if is_test and slot.tracing and asked_by_user() else result

    def derived(self, value: Any, other: Any = None) -> Any:
        """Makes a number that was computed from this one, and perhaps another, unknown too."""
        is_numpys = isinstance(value, np.integer | np.floating)
        plain = value.item() if is_numpys else value
        if type(plain) not in (int, float):
            return value
        number = (
            UnknownFloat(plain) if type(plain) is float else UnknownInteger.read_at(vars(self).get("line", ""), plain)
        )
        number.scalar = value if is_numpys else None
        number.is_drawn = self.is_drawn and (not isinstance(other, _Unknown) or other.is_drawn)
        return number


def as_plain(value: Any) -> Any:
    """The number of Python's or NumPy's that a marked one stands for. Anything else stays as it is."""
    if type(value) not in (UnknownFloat, UnknownInteger, DrawnFloat):
        return value
    return value.real if (scalar := vars(value).get("scalar")) is None else scalar


class UnknownFloat(_Unknown, _Float):
    """What `loss.item()` gives. Arithmetic on it is unknown too, and comparing it is a branch."""

    def __bool__(self) -> bool:
        return decide(True) if _asked_by_job() else float.__bool__(self)

    def __neg__(self) -> float:
        return cast(float, self.derived(float.__neg__(self)))

    def __abs__(self) -> float:
        return cast(float, self.derived(float.__abs__(self)))

    def __int__(self) -> int:
        return int(_whole(self, float.__int__(self))) if _asked_by_job() else float.__int__(self)

    def __round__(self, digits: Any = None) -> Any:
        if digits is not None:
            return self.derived(float.__round__(self, digits))
        return _whole(self, float.__round__(self)) if _asked_by_job() else float.__round__(self)


class UnknownInteger(_Unknown, int):
    """What a script's own loop gets for a count such as `correct.sum().item()`."""

    __hash__ = int.__hash__
    line = ""
    """Where it, or a number that it was computed from, was read."""
    anchor: "UnknownInteger | None" = None
    """The unknown integer that this one is a known distance from, as `start + 16` is from `start`."""

    @classmethod
    def read_at(cls, line: str, value: int) -> "UnknownInteger":
        number = cls(value)
        number.line = line
        return number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Notes that this integer may be on its way to an operator, and gives its true class.

        PyTorch's parser asks each argument whether it is a `SymInt`, and then passes on a plain integer.
        """
        if slot.tracing is not None:
            unknowns, place = slot.tracing.unknowns, _place(sys._getframe(1))
            earlier = unknowns.parsed.numbers if unknowns.parsed and unknowns.parsed.place == place else ()
            unknowns.parsed = _Parsed((*(each for each in earlier[-2:] if each is not self), self), place)
        return UnknownInteger

    def __reduce__(self) -> Any:
        return int, (int.__int__(self),)

    def __bool__(self) -> bool:
        return decide(int.__bool__(self)) if _asked_by_job() else int.__bool__(self)


class _Parsed(NamedTuple):
    numbers: tuple[UnknownInteger, ...]
    """The latest few unknown integers whose types were asked for."""
    place: tuple[CodeType, int]


def _anchor_of(number: UnknownInteger) -> UnknownInteger:
    return number if number.anchor is None else number.anchor


def _is_window(operator: str, arguments: Sequence[Any], numbers: Sequence[UnknownInteger]) -> bool:
    """Whether a slice goes from one unknown place to another at a known distance, so that its size is known."""
    ends = numbers[-2:]
    is_between = operator == "slice" and list(arguments[2:4]) == [int.__int__(each) for each in ends]
    return is_between and len(ends) == 2 and _anchor_of(ends[0]) is _anchor_of(ends[1])


def _place(frame: FrameType) -> tuple[CodeType, int]:
    return frame.f_code, frame.f_lasti


def note_if_size(operator: str, arguments: Sequence[Any], caller: FrameType) -> None:
    """Takes an operator's arguments, and notes the unknown integer that was parsed last if it is among them."""
    unknowns = current().unknowns
    (numbers, place), unknowns.parsed = unknowns.parsed, None
    if _is_window(operator, arguments, numbers):
        return
    number = numbers[-1]
    integers = [
        each for value in arguments for each in (value if type(value) is list else [value]) if type(each) is int
    ]
    if place == _place(caller) and int.__int__(number) in integers and not number.is_drawn:
        unknowns.sizing_lines.add(number.line or current_line())


class LookedUp:
    """Takes the place of a table for one lookup by an unknown integer. An integer that this finds is unknown too."""

    def __init__(self, table: Any, line: str) -> None:
        self._table, self._line = table, line

    def __getitem__(self, index: Any) -> Any:
        found = self._table[index]
        return UnknownInteger.read_at(self._line, found) if type(found) is int else found


class DrawnFloat(_Float):
    """A draw at one end of its range. The ends settle one test of it, but not the middle of an `elif` chain."""

    low = high = 0.0
    first_test: tuple[str, int] | None = None

    @classmethod
    def between(cls, value: float, low: float, high: float) -> float:
        number = cls(value)
        number.low, number.high = low, high
        return number


def _on_plain(name: str, number: float, other: Any) -> Any:
    is_whole = isinstance(number, int) and not isinstance(other, float)
    return getattr(int, name)(number, other) if is_whole else getattr(float, name)(float(number), other)


def _arithmetic(name: str) -> Callable[[UnknownFloat | UnknownInteger, Any], Any]:
    def method(self: UnknownFloat | UnknownInteger, other: Any) -> Any:
        if self.scalar is not None and isinstance(other, int | float):  # NumPy divides by zero without an error
            result = self.derived(getattr(self.scalar, name)(as_plain(other)), other)
        else:
            result = self.derived(_on_plain(name, self, other), other)
        if name in _SHIFTS and type(self) is type(result) is UnknownInteger and type(other) is int:
            result.anchor = _anchor_of(self)
        return result

    return method


def _rounding(function: Callable[[float], int]) -> Callable[[float], Any]:
    def method(self: float) -> Any:
        plain = function(float.__float__(self))
        return _whole(self, plain) if _asked_by_job() else plain

    return method


def _unknown_comparison(name: str) -> Callable[[UnknownFloat | UnknownInteger, Any], Any]:
    """Makes a comparison method whose outcome is a branch where the job's code calls it."""

    def method(self: UnknownFloat | UnknownInteger, other: Any) -> Any:
        usual = _on_plain(name, self, other)
        # As with `isnan`, a test for a number that is not finite fails.
        if usual is NotImplemented or other is self or not _asked_by_job():
            return usual
        caller = sys._getframe(1)
        if name == "__eq__" and caller.f_code.co_code[caller.f_lasti] not in _TESTS:  # a lookup, as in `names[label]`
            return usual or other.real == self.found_equal
        if not math.isfinite(other) and not current().is_steered:  # there it may be the best score so far
            return usual
        outcome = decide(usual)
        if name == ("__eq__" if outcome else "__ne__"):
            self.found_equal = other.real
        return outcome

    return method


def _drawn_comparison(name: str) -> Callable[[DrawnFloat, Any], Any]:
    """Makes a comparison method for a draw, whose tests within its range are branches, but for the first."""

    def method(self: DrawnFloat, other: Any) -> Any:
        usual = getattr(float, name)(self, other)
        if usual is NotImplemented or not _asked_by_job() or not self.low < other < self.high:
            return usual
        place = current_line(), current_instruction()
        self.first_test = self.first_test or place
        return usual if place == self.first_test else decide(usual)

    return method


for _name in _ARITHMETIC:
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(UnknownFloat, _method, _arithmetic(_method))
        setattr(UnknownInteger, _method, _arithmetic(_method))
for _function in (math.floor, math.ceil, math.trunc):
    setattr(UnknownFloat, f"__{_function.__name__}__", _rounding(_function))
for _name in _COMPARISONS:
    setattr(UnknownFloat, f"__{_name}__", _unknown_comparison(f"__{_name}__"))
    setattr(UnknownInteger, f"__{_name}__", _unknown_comparison(f"__{_name}__"))
    setattr(DrawnFloat, f"__{_name}__", _drawn_comparison(f"__{_name}__"))
