"""Gives a formula its inputs in forms that no call can change, or do harm through."""

import dis
import functools
from fractions import Fraction
from types import CellType, CodeType, FunctionType, MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

from oomcheck.locations import is_users
from oomcheck.tracing.formulas import BUILTINS, PURE_MODULES
from oomcheck.tracing.instrument import as_written

OPAQUE = object()
"""Stands for an input that has no such form."""
_SCALARS = frozenset({int, float, bool, str, bytes, range, type(None), Fraction})
_PURE = frozenset(id(part) for each in PURE_MODULES for part in (each, *filter(callable, vars(each).values())))
_UFUNCS = SimpleNamespace(**{name: each for name, each in vars(np).items() if isinstance(each, np.ufunc)})
_MOST_ITEMS, _DEEPEST = 64, 3


def frozen(value: Any, depth: int = 0) -> Any:
    """The value in a form that no call can change or do harm through, or `OPAQUE`."""
    kind = type(value)
    if kind in _SCALARS or kind is np.ufunc or id(value) in _PURE:
        return value
    if kind is FunctionType and depth < _DEEPEST and is_users(value.__code__.co_filename):
        return _cut_off(value, depth + 1)
    if kind in (tuple, list, set, frozenset, dict) and len(value) <= _MOST_ITEMS:
        items = [*value, *value.values()] if kind is dict else value
        if all(_SCALARS.issuperset(map(type, each if type(each) is tuple else [each])) for each in items):
            return MappingProxyType(dict(value)) if kind is dict else tuple(value)
    return _UFUNCS if value is np else OPAQUE


def _cut_off(function: FunctionType, depth: int) -> Any:
    """A copy that reaches only frozen values, so that whatever else it tries raises or is lost."""
    code = as_written(function.__code__)
    if code is None or _has_a_loop(code):  # it might wait for what it cannot reach
        return OPAQUE
    scope = function.__globals__
    names = {name: frozen(scope[name], depth) for name in code.co_names if name in scope}
    defaults = tuple(frozen(each, depth) for each in function.__defaults__ or ())
    try:
        cells = tuple(CellType(frozen(each.cell_contents, depth)) for each in function.__closure__ or ())
    except ValueError:  # a variable has no value yet
        return OPAQUE
    return FunctionType(code, {**names, "__builtins__": BUILTINS}, None, defaults, cells)


@functools.cache
def _has_a_loop(code: CodeType) -> bool:
    jumps = (each for each in dis.get_instructions(code) if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return any(each.argval <= each.offset for each in jumps) or any(map(_has_a_loop, inner))
