"""Takes the arguments or the result of a call apart into tensors and the rest, and puts them together again."""

import enum
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import SymFloat, SymInt, Tensor, nn

from oomcheck.meta.symbolic.sizes import hint, node_of
from oomcheck.meta.values.numbers import UnknownFloat, UnknownInteger

ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.memory_format, range})
_HASHABLE = (np.number, np.bool_, enum.Enum, type, FunctionType, BuiltinFunctionType, UnknownFloat, UnknownInteger)
_DEEPEST, _MOST_PARTS = 8, 4096


class _Leaf(NamedTuple):
    number: int


class _Atom(NamedTuple):
    kind: type
    """Tells `1` from `True`."""
    value: Any


class _Size(NamedTuple):
    node: Any


class _Container(NamedTuple):
    kind: Any
    keys: tuple[Hashable, ...] | None
    items: tuple[Hashable, ...]
    attributes: tuple[tuple[str, Hashable], ...]


class Tree:
    """A value taken apart into its tensors and an outline of the rest.

    `outline` is hashable and holds no tensor. Unless `is_whole`, some part of the value could not be described.
    """

    def __init__(self, value: Any, *, pins_floats: bool = False) -> None:
        self._pins_floats = pins_floats
        self.tensors: list[Tensor] = []
        """Each once, however often it occurs."""
        self.is_whole = True
        self._numbers: dict[int, int] = {}
        self._parts = 0
        self.outline = self._outline(value, 0)

    def _outline(self, value: Any, depth: int) -> Hashable:
        kind = type(value)
        self._parts += 1
        if isinstance(value, Tensor):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return _Leaf(self._numbers[id(value)])
        if kind in ATOMS or isinstance(value, _HASHABLE):
            return _Atom(kind, value)
        if kind is SymInt:
            return _Size(node_of(value))
        if kind is SymFloat:  # reading it pins what it was computed from
            return _Atom(float, float(value) if self._pins_floats else hint(value))
        is_container = isinstance(value, dict | list | tuple)
        has_parts = is_container or (hasattr(value, "__dict__") and not isinstance(value, nn.Module))
        if not has_parts or depth == _DEEPEST or self._parts > _MOST_PARTS:
            self.is_whole = False
            return None
        items = value.values() if isinstance(value, dict) else value if is_container else ()
        return _Container(
            kind,
            tuple(value.keys()) if isinstance(value, dict) else None,
            tuple([self._outline(item, depth + 1) for item in items]),
            tuple([(name, self._outline(part, depth + 1)) for name, part in getattr(value, "__dict__", {}).items()]),
        )


def rebuilt(outline: Any, tensors: Sequence[Tensor], size: Callable[[Any], Any] = lambda node: node.value) -> Any:
    """The value that a whole tree's outline describes, with these tensors. `size` gives each symbolic number."""
    if type(outline) is _Leaf:
        return tensors[outline.number]
    if type(outline) is _Atom:
        return outline.value
    if type(outline) is _Size:
        return size(outline.node)
    kind, items = outline.kind, [rebuilt(item, tensors, size) for item in outline.items]
    # A subclass's own constructor may take anything, so the builtin's fills it, as `copy` does.
    if issubclass(kind, tuple):
        made = kind(items) if hasattr(kind, "n_fields") or kind is torch.Size else tuple.__new__(kind, items)
    else:
        made = kind.__new__(kind)
        if issubclass(kind, dict):
            (OrderedDict if issubclass(kind, OrderedDict) else dict).__init__(made)
            for key, item in zip(outline.keys, items, strict=True):
                (OrderedDict if issubclass(kind, OrderedDict) else dict).__setitem__(made, key, item)
        elif issubclass(kind, list):
            list.extend(made, items)
    for name, part in outline.attributes:
        vars(made)[name] = rebuilt(part, tensors, size)
    return made


def with_arguments(args: Sequence[Any], kwargs: dict[str, Any], changes: Mapping[int | str, Any]) -> tuple[Any, Any]:
    """The arguments of a call, with those at some places or of some names replaced."""
    changed = tuple(changes.get(at, each) for at, each in enumerate(args))
    return changed, {name: changes.get(name, each) for name, each in kwargs.items()}
