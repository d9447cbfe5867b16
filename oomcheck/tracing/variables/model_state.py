"""Describes all that a call of a model can read besides its arguments, so that a change in any of it is noticed.

That is its modules with their attributes, weights and hooks, and the globals and closures of the user's functions
among them. Of any other object, it is the flags and the attributes that the code on the way to it names.
"""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable
from contextvars import ContextVar
from itertools import filterfalse, zip_longest
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import SymFloat, SymInt, Tensor, nn
from torch.nn.parameter import is_lazy

from oomcheck.locations import is_users
from oomcheck.meta.storage import is_meta
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import really
from oomcheck.tracing.variables.mentions import (
    Names,
    Reach,
    functions_behind,
    is_users_class,
    mentioned,
    mentioned_by_user,
    reach,
    read_by,
)
from oomcheck.tracing.variables.trees import ATOMS

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
identity = object.__hash__
"""Serves as `id`, each call of which goes through the worker's audit hooks and so takes several times as long."""
_SYMBOLIC = frozenset({SymInt, SymFloat})
_CALLABLES = frozenset({FunctionType, MethodType, functools.partial})
_CACHED_FUNCTION: Any = type(functools.cache(len))
_DEEPEST = 7
_NEAR = 2
"""The depth that the count starts from anew behind a name that the user's code spells out, as in `cfg.model.size`."""
_LONGEST, _LONGEST_PLAIN = 256, 4096
"""A longer container is known by its length and its ends. The second is for one of plain values, or of integers."""
_MOST_VALUES = 16
"""A tensor or an array of floats on the host that is no larger may be a setting, so its values count."""
_ANY_OBJECT = frozenset({"__call__", "__getitem__", "__getattr__"})
_ANY_FUNCTION = frozenset({"forward", "backward"})
"""What `apply` runs of an `autograd.Function`."""


def _is_stateless(hook: Any) -> bool:
    return type(hook) is FunctionType and not hook.__closure__ and not is_users(hook.__code__.co_filename)


class ModelState:
    """`description` is equal at two times only if a call at one would read what it reads at the other."""

    def __init__(self, model: object, method: str, left_out: Collection[str] = (), also: Iterable[Any] = ()) -> None:
        """`model` may be a list of models, optimizers and functions too. `method` is called beside `forward`.

        `left_out` names attributes of its modules that the description is to do without. `also` are further
        functions that the call may run.
        """
        self._skipped = _OF_EVERY_MODULE.union(left_out).__contains__
        self.weights: list[Tensor] = []
        self.other_tensors: list[Tensor] = []
        self.holders: list[Any] = []
        """The dicts and lists that hold a symbolic number."""
        self.abridged: list[object] = []
        """What is too long, or lies too deep, for all its values to be described."""
        self.has_symbols = False
        self._seen: set[int] = set()
        self._seen_parts: set[tuple[type, str]] = set()
        self._users_names: set[str] = set()
        """The names that the user's functions mention, as far as they have been met."""
        self._path: set[str] = set()
        self._found: list[Any] = []
        for each in (model, *also):
            self._value(each, frozenset({"forward", method}), 0)
        self.description = tuple(self._found)

    def attached_to(self, tensors: Iterable[Tensor]) -> tuple[Any, ...]:
        """Describes what the script has put on a call's tensors, as far as the model's code names it."""
        start = len(self._found)
        for tensor in tensors:
            self._attached(tensor, frozenset(self._users_names), _NEAR)
        return tuple(self._found[start:])

    def _module(self, module: nn.Module, names: Names, depth: int) -> None:
        if identity(module) in self._seen:
            return
        self._seen.add(identity(module))
        attributes, found = vars(module), self._found
        hooked = [attributes[hooks] for hooks in HOOKS if attributes[hooks]]
        for holder in (attributes, *hooked):  # a function that it holds may be given the module
            if not _CALLABLES.isdisjoint(map(type, holder.values())):
                names = names.union(*(mentioned_by_user(each) for each in holder.values() if type(each) in _CALLABLES))
        names = self._class(type(module), names, depth).names
        found.append(type(module).forward)
        for name in filterfalse(self._skipped, attributes):
            if type(value := attributes[name]) in ATOMS:
                found.append(value)
            elif name in names or isinstance(value, Tensor):
                if type(value) in _SYMBOLIC:
                    self.holders.append(attributes)
                self._value(value, names, depth + 1)
        for weight in attributes["_parameters"].values():
            if weight is not None and identity(weight) not in self._seen:
                self._seen.add(identity(weight))
                self.weights.append(weight)
                found.append(None if is_lazy(weight) else (weight.requires_grad, weight.dtype, weight.shape))
                if weight.__dict__:
                    self._attached(weight, names, depth + 1)
                if weight._backward_hooks or weight._post_accumulate_grad_hooks:
                    self._hooks(weight._backward_hooks or {}, names, depth)
                    self._hooks(weight._post_accumulate_grad_hooks or {}, names, depth)
        for buffer in attributes["_buffers"].values():
            self._value(buffer, names, depth + 1)
        for hooks in hooked:
            self._hooks(hooks, names, depth)
        for child in attributes["_modules"].values():
            if child is not None:
                self._module(child, names, depth)

    def _hooks(self, hooks: dict[int, Any], names: Names, depth: int) -> None:
        """Describes a table of hooks, with a library's stateless hook counted once.

        A library may add one hook anew in each step, as TRL's DPO does. Its repeats are left to spot checks.
        """
        distinct = {hook.__code__ if _is_stateless(hook) else key: hook for key, hook in hooks.items()}
        self._found.append(len(distinct))
        for hook in distinct.values():
            self._value(hook, names, depth + 1)

    def _class(self, kind: type, names: Names, depth: int) -> Reach:
        """Describes the user's parts of a class that these names reach, and returns that reach."""
        reached = reach(kind, names)
        self._found.append(kind)
        for owner, name in filterfalse(self._seen_parts.__contains__, reached.users_parts):
            self._seen_parts.add((owner, name))
            part = vars(owner)[name]
            for each in list(functions_behind(part)) or [part]:
                self._value(each, reached.names, depth + 1)
        return reached

    def _value(self, value: Any, names: Names, depth: int) -> None:
        kind, found = type(value), self._found
        if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, value))):
            found.append(value)
        elif isinstance(value, Tensor):
            self._tensor(value)
        elif isinstance(value, int | float | str | SymInt | SymFloat | np.generic):
            self.has_symbols |= kind in _SYMBOLIC
            found.append(hint(value) if kind in _SYMBOLIC else repr(value))
        elif isinstance(value, np.ndarray):
            self._array(value)
        elif isinstance(value, nn.Module):
            self._module(value, names, depth)
        elif identity(value) in self._seen:
            found.append(kind)
        elif depth > _DEEPEST:
            found.append(kind)
            self.abridged.append(value)
        else:
            self._seen.add(identity(value))
            self._parts(value, names, depth + 1)

    def _tensor(self, tensor: Tensor) -> None:
        self.other_tensors.append(tensor)
        if is_lazy(tensor):
            return
        shape = tuple(tensor.shape)
        if SymInt in map(type, shape):
            self.has_symbols, shape = True, tuple(map(hint, shape))
        self._found.append((tensor.dtype, tensor.requires_grad, shape))
        if is_meta(tensor):
            return
        most = _MOST_VALUES if tensor.is_floating_point() or tensor.is_quantized else _LONGEST_PLAIN
        if tensor.layout != torch.strided or tensor.numel() > most:
            self.abridged.append(tensor)
        else:
            with really():
                self._found.append(tuple(tensor.flatten().tolist()))

    def _array(self, array: np.ndarray) -> None:
        is_short = array.size <= (_LONGEST_PLAIN if array.dtype.kind in "biu" else _MOST_VALUES)
        self._found.append((array.shape, is_short and array.tobytes()))
        if not is_short:
            self.abridged.append(array)

    def _named(self, parts: Iterable[tuple[Any, Any]], names: Names, depth: int) -> None:
        """Describes named parts, and looks deeper behind a name that the user's code mentions.

        Each name helps only once on a path, so that a linked list is not followed to its end.
        """
        for name, part in parts:
            if depth > _NEAR and type(name) is str and name in self._users_names and name not in self._path:
                self._path.add(name)
                self._value(part, names, _NEAR)
                self._path.remove(name)
            else:
                self._value(part, names, depth)

    def _container(self, value: Any, names: Names, depth: int) -> None:
        self._found.append(len(value))
        parts = list(value.values() if isinstance(value, dict) else value)
        keys = tuple(value) if isinstance(value, dict) and len(value) <= _LONGEST_PLAIN else ()
        self._found.append(ATOMS.issuperset(map(type, keys)) and keys)
        if len(parts) <= _LONGEST_PLAIN and ATOMS.issuperset(map(type, parts)):
            self._found.append(tuple(parts))
            return
        if len(parts) > _LONGEST:
            keys, parts = (), [parts[0], parts[-1]]
            self.abridged.append(value)
        if type(value) in (dict, list) and _SYMBOLIC & set(map(type, parts)):
            self.holders.append(value)
        self._named(zip_longest(keys, parts), names, depth)

    def _object(self, value: Any, names: Names, depth: int) -> None:
        names, _, fields = self._class(type(value), names | _ANY_OBJECT, depth)
        has_attributes = isinstance(value, threading.local) or inspect.getattr_static(value, "__dict__", None)
        attributes = vars(value) if has_attributes else {}
        parts = [(name, part) for name, part in attributes.items() if name in names or type(part) is bool]
        for name in fields:
            with contextlib.suppress(Exception):  # it has no value yet, or no longer
                parts.append((name, getattr(value, name)))
        self._named(parts, names, depth)

    def _attached(self, value: Any, names: Names, depth: int) -> None:
        """Describes what the user's code may have put on a tensor or a function."""
        self._named([each for each in vars(value).items() if each[0] in self._users_names], names, depth)

    def _parts(self, value: Any, names: Names, depth: int) -> None:
        parts: list[Any] = []
        if isinstance(value, dict | list | tuple | deque | set | frozenset):
            self._container(value, names, depth)
        elif hasattr(type(value), "__next__"):  # nothing tells how far it has come
            self._found.append(object())
        elif isinstance(value, MethodType):
            names, parts = names | {value.__name__}, [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, _CACHED_FUNCTION):
            parts = [value.__wrapped__]
        elif isinstance(value, weakref.ref | ContextVar):
            parts = [value.get(None) if isinstance(value, ContextVar) else value()]
        elif isinstance(value, FunctionType):
            names, parts = self._function(value, names)
            self._attached(value, names, depth)
        elif isinstance(value, type):
            self._class(value, names | _ANY_FUNCTION if is_users_class(value) else frozenset(), depth)
        elif isinstance(value, ModuleType):
            self._found.append(value)
            is_own = is_users(vars(value).get("__file__") or "<")
            parts = [part for name, part in vars(value).items() if name in names] if is_own else []
        elif not type(value).__module__.startswith(("oomcheck.", "logging")):
            self._object(value, names, depth)
        for part in parts:
            self._value(part, names, depth)

    def _function(self, function: FunctionType, names: Names) -> tuple[Names, list[Any]]:
        """Notes a function's place, and gives the names and the values that it can read."""
        code = function.__code__
        self._found.append((code.co_filename, code.co_firstlineno))
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # its variable has no value yet
                cells.append(cell.cell_contents)
        if not is_users(code.co_filename):  # a library's wrapper, which may hold one of the user's
            return names, [each for each in cells if isinstance(each, FunctionType | MethodType)]
        self._users_names |= mentioned(code)
        scope, read = function.__globals__, read_by(code, "LOAD_GLOBAL", "LOAD_NAME")
        parts = [scope[name] for name in read if name in scope]
        parts += [sys.modules.get(name) for name in read_by(code, "IMPORT_NAME")]
        return names | mentioned(code), [*cells, *parts, function.__defaults__, function.__kwdefaults__]
