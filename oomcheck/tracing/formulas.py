"""Makes a function of a test that does not move evenly with the step, such as `math.log2(step).is_integer()`.

A jump can then try it on the steps that it means to skip. It is only ever given values that it cannot change.
"""

import ast
import copy
import math
from collections.abc import Callable, Iterator
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from oomcheck.tracing.hook_calls import called_name

OPAQUE = object()
"""Stands for an input that a formula must not be given."""
PREDICATES = ("is_integer", "endswith", "startswith")
"""Methods of numbers and texts whose call is a test by itself."""
_UNEVEN_BUILTINS = (abs, bin, format, hex, int, pow, repr, round, str)
_BUILTINS = {each.__name__: each for each in (*_UNEVEN_BUILTINS, bool, float, len, max, min, range)}
_UNEVEN_CALLS = {*(each.__name__ for each in _UNEVEN_BUILTINS), *vars(math), *PREDICATES, "bit_count", "bit_length"}
_UNEVEN_OPERATORS = (ast.Pow, ast.BitAnd, ast.BitXor, ast.LShift, ast.RShift)
_PARTS = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Attribute, ast.Subscript, ast.Slice, ast.Name, ast.Constant),
    *(ast.JoinedStr, ast.FormattedValue, ast.Tuple, ast.List, ast.Set, ast.Dict),
)
"""With these alone, every input is read whenever the test is made, so reading it first changes nothing."""
_UFUNCS = SimpleNamespace(**{name: each for name, each in vars(np).items() if isinstance(each, np.ufunc)})
_SCALARS = (int, float, bool, str, range, type(None))
_MOST_ITEMS = 64


class Formula(NamedTuple):
    function: Callable[..., Any]
    uneven: frozenset[int]
    """The places of the inputs that pass through something uneven. For the rest, the watched comparisons are enough."""


def formula_of(test: ast.expr) -> tuple[Formula, list[ast.expr]] | None:
    """With the expressions of its inputs. None if it has no uneven part, or is more than a plain expression."""
    if not any(map(_is_uneven, ast.walk(test))):
        return None
    if not all(isinstance(node, _PARTS) for node in ast.walk(test) if isinstance(node, ast.expr)):
        return None
    inputs = _Inputs()
    body = inputs.visit(copy.deepcopy(test))
    names = [f"_{place}" for place in range(len(inputs.found))]
    uneven = frozenset(names.index(name) for name in _uneven_names(body) if name in names)
    function = eval(f"lambda {', '.join(names)}: {ast.unparse(body)}", {"__builtins__": _BUILTINS})
    return (Formula(function, uneven), [*inputs.found.values()]) if uneven else None


def frozen(value: Any) -> Any:
    """An input that is no number, in a form that no call can change or do harm through. Otherwise `OPAQUE`."""
    kind = type(value)
    if kind in _SCALARS or value is math or kind is np.ufunc:
        return value
    if kind is type(math.log) and value.__self__ is math:
        return value
    if kind in (tuple, list, set, frozenset, dict) and len(value) <= _MOST_ITEMS:
        items = [*value, *value.values()] if kind is dict else value
        if all(type(each) in _SCALARS for each in items):
            return MappingProxyType(dict(value)) if kind is dict else tuple(value)
    return _UFUNCS if value is np else OPAQUE


def _is_uneven(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, _UNEVEN_OPERATORS)
    return isinstance(node, ast.JoinedStr) or called_name(node) in _UNEVEN_CALLS


def _uneven_names(test: ast.expr) -> Iterator[str]:
    for part in filter(_is_uneven, ast.walk(test)):
        yield from (node.id for node in ast.walk(part) if isinstance(node, ast.Name))


def _is_input(node: ast.AST) -> bool:
    """A variable, an attribute or a named item of one, or its length."""
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) == "len" and len(node.args) == 1 and _is_input(node.args[0])
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and type(node.slice.value) is str and _is_input(node.value)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_input(node.value))


class _Inputs(ast.NodeTransformer):
    """Puts an argument in the place of each input."""

    def __init__(self) -> None:
        self.found: dict[str, ast.expr] = {}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and _is_input(node):
            self.found.setdefault(text := ast.unparse(node), node)
            return ast.Name(f"_{list(self.found).index(text)}", ast.Load())
        if not isinstance(node, ast.Call):
            return self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):  # a method's owner is the input, since it may be what moves
            node.func.value = self.visit(node.func.value)
        elif ast.unparse(node.func) not in _BUILTINS:
            node.func = self.visit(node.func)
        node.args, node.keywords = [*map(self.visit, node.args)], [*map(self.visit, node.keywords)]
        return node
