"""Keeps a number unknown, or symbolic, as it goes through `float` or `int`, which would give back a plain one.

`type` gives the type of the number that it stands for.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import SymFloat, Tensor

from oomcheck.meta.state import slot
from oomcheck.meta.storage import is_meta
from oomcheck.meta.values.marking import is_marked, marked
from oomcheck.meta.values.numbers import DrawnFloat, UnknownFloat, UnknownInteger, as_plain, truncated

NAMES = ("float", "int", "type")


def convert(function: Callable[[Any], Any], value: Any) -> Any:
    """Runs `float`, `int` or `type` for the user's code, and keeps an unknown or symbolic number so."""
    if function is type:
        return type(as_plain(value))
    if slot.tracing is None:
        return function(value)
    is_traced = type(value) is Tensor and is_meta(value)
    if is_traced and (slot.tracing.is_steered or (function is float and value.is_floating_point())):
        value = value.item()
    if function is int and type(value) in (UnknownFloat, UnknownInteger):
        return truncated(value) if type(value) is UnknownFloat else value
    if function is int and type(value) is SymFloat and not slot.tracing.is_steered:
        return math.trunc(value)  # as in `int(frames / stride)`; `int` itself could only give one number
    if function is float and type(value) is DrawnFloat:
        return value
    return marked(function(value)) if is_marked(value) else function(value)
