"""The time of day as `datetime` gives it. How long a run takes cannot be known, so a test of it is a branch."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from oomcheck.meta.state import slot
from oomcheck.meta.values.choices import decide
from oomcheck.meta.values.numbers import UnknownFloat, guessed_integer

_JUST_NOW = timedelta(seconds=1)


class UnknownDuration(timedelta):
    def total_seconds(self) -> float:
        return UnknownFloat(super().total_seconds())

    @property
    def seconds(self) -> Any:
        return guessed_integer(super().seconds) if slot.tracing else super().seconds


class UnknownTime(datetime):
    def __sub__(self, other: Any) -> Any:
        return _as_duration(super().__sub__(other))

    def __rsub__(self, other: Any) -> Any:
        return _as_duration(datetime.__sub__(other, self)) if isinstance(other, datetime) else NotImplemented


def _as_duration(value: Any) -> Any:
    return UnknownDuration(value.days, value.seconds, value.microseconds) if type(value) is timedelta else value


def marked_if_now(time: datetime) -> datetime:
    """Marks a time as unknown if it is the present. Any other time, such as a date in the data, is known."""
    is_now = abs(time - datetime.now(time.tzinfo)) < _JUST_NOW
    return UnknownTime.combine(time.date(), time.timetz()) if is_now else time


def _branching(relation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compare(self: Any, other: Any) -> Any:
        usual = relation(self, other)
        return usual if usual is NotImplemented or slot.tracing is None else decide(usual)

    return compare


for _kind in (UnknownDuration, UnknownTime):
    for _name in ("__lt__", "__le__", "__gt__", "__ge__"):
        setattr(_kind, _name, _branching(getattr(_kind, _name)))
