"""The integers that the user's source names in its loops and functions, and the tables that it may search."""

import ast
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from oomcheck.tracing import instrument

_POWERS_OF_TWO = frozenset(1 << bit for bit in range(1, 40))
"""A test of a count's bits first turns at one of them. Inside a model, no formula foresees that."""
_ENDS = frozenset({ast.Assert, ast.Name, ast.Constant, ast.Load})


class Literals(NamedTuple):
    listed: set[int]
    """The items of a list, a tuple or a set, the keys of a dictionary, the cases of a `match`, and bits."""
    single: set[int]
    searched: set[str]
    """The names that are read as a whole, as `bisect(milestones, step)` does, and not item by item."""


class _Place(NamedTuple):
    first_line: int
    """The first line of the function that holds the place."""
    is_in_loop: bool


def of_all_code() -> Literals:
    return _joined(each for source in instrument.users_sources().values() for each in _by_place(source).values())


def of_loop(called: Collection[CodeType], running: Collection[CodeType]) -> Literals:
    """The literals in the functions that a loop calls, and in the loops of the functions that it runs in."""
    sources = instrument.users_sources()
    parts = [(code, False) for code in called] + [(code, True) for code in (*called, *running)]
    return _joined(
        _by_place(sources[code.co_filename])[_Place(code.co_firstlineno, is_in_loop)]
        for code, is_in_loop in parts
        if code.co_filename in sources
    )


def _joined(parts: Iterable[Literals]) -> Literals:
    whole = _nothing()
    for part in parts:
        for into, more in zip(whole, part, strict=True):
            into.update(more)  # type: ignore[attr-defined]
    return whole


def _nothing() -> Literals:
    return Literals(set(), set(), set())


@functools.cache
def _by_place(source: bytes) -> dict[_Place, Literals]:
    found: dict[_Place, Literals] = defaultdict(_nothing)
    for node, parent, place in _repeated_nodes(ast.parse(source)):
        if isinstance(node, ast.Constant) and type(node.value) is int:
            is_key = isinstance(parent, ast.Dict) and node in parent.keys
            is_item = is_key or isinstance(parent, ast.List | ast.Tuple | ast.Set | ast.MatchValue)
            (found[place].listed if is_item else found[place].single).add(node.value)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.RShift):
            found[place].listed.update(_POWERS_OF_TWO)
        elif (name := _name_of(node)) and not _is_read_by_item(node, parent):
            found[place].searched.add(name)
    return found


def _repeated_nodes(module: ast.Module) -> Iterator[tuple[ast.AST, ast.AST, _Place]]:
    """The nodes that may run more than once, each with its parent and its place."""
    waiting: list[tuple[ast.AST, _Place | None]] = [(module, None)]
    while waiting:
        parent, place = waiting.pop()
        if isinstance(parent, ast.FunctionDef | ast.Lambda):
            place = _Place(min(each.lineno for each in (parent, *getattr(parent, "decorator_list", ()))), False)
        elif isinstance(parent, ast.For | ast.While):
            place = _Place(place.first_line if place else 1, True)
        for node in parent.body if isinstance(parent, ast.FunctionDef) else ast.iter_child_nodes(parent):
            if place:
                yield node, parent, place
            if type(node) not in _ENDS:
                waiting.append((node, place))


def _name_of(node: ast.AST) -> str | None:
    """The name or attribute that a node reads, or its text, which may be the key of a setting."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else None
    is_read = isinstance(getattr(node, "ctx", None), ast.Load)
    return getattr(node, "id", getattr(node, "attr", None)) if is_read else None


def _is_read_by_item(node: ast.AST, parent: ast.AST) -> bool:
    """Whether a name is only indexed, counted or looped over.

    A test against such an item is watched as any other is.
    """
    if isinstance(parent, ast.Call):
        return isinstance(parent.func, ast.Name) and parent.func.id in ("len", "enumerate", "zip", "reversed")
    is_indexed = isinstance(parent, ast.Subscript) and node is parent.value and not isinstance(parent.slice, ast.Slice)
    return is_indexed or node is getattr(parent, "iter", None)
