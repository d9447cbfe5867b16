"""Describes all that a call of a model can read besides its arguments, so that a change in any of it is noticed.

That is its modules with their attributes, weights and hooks, and the globals and closures of the user's functions
among them. Of any other object, it is the flags and the attributes that the code on the way to it names.
"""

import contextlib
import dis
import functools
import inspect
from collections import deque
from collections.abc import Collection, Iterator
from itertools import filterfalse
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import SymFloat, SymInt, Tensor, nn
from torch.nn.parameter import is_lazy

from oomcheck.locations import PACKAGE, is_users
from oomcheck.meta.storage import is_meta
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import really
from oomcheck.tracing.variables.trees import ATOMS

Names = frozenset[str]

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
identity = object.__hash__
"""Serves as `id`, each call of which goes through the worker's audit hooks and so takes several times as long."""
_SYMBOLIC = frozenset({SymInt, SymFloat})
_CALLABLES = frozenset({FunctionType, MethodType, functools.partial})
_DEEPEST = 7
_LONGEST = 256
"""A longer container is known by its length and its ends."""
_MOST_VALUES = 16
"""A tensor or an array on the host that is no larger may be a counter or a setting, so its values count."""


class _Reach(NamedTuple):
    """What can run when some names are looked up on an instance of a class."""

    names: Names
    """Those, and all that the code behind them mentions."""
    users_parts: tuple[tuple[type, str], ...]
    """The methods and class attributes among them that the user wrote."""


@functools.cache
def _mentioned(code: CodeType) -> Names:
    """Texts count too, since `getattr` takes one."""
    inner = (_mentioned(each) for each in code.co_consts if isinstance(each, CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset((*code.co_names, *texts)).union(*inner)


def _functions_behind(part: Any) -> Iterator[FunctionType]:
    part = getattr(part, "fget", None) if isinstance(part, property) else getattr(part, "__func__", part)
    while isinstance(part, FunctionType):
        if not part.__code__.co_filename.startswith(PACKAGE):
            yield part
        part = getattr(part, "__wrapped__", None)


def _mentioned_by_user(part: Any) -> Names:
    codes = (
        (each.__code__ for each in _functions_behind(part.func if type(part) is functools.partial else part))
        if type(part) in _CALLABLES
        else ()
    )
    return frozenset().union(*(_mentioned(code) for code in codes if is_users(code.co_filename)))


@functools.cache
def _is_users_class(kind: type) -> bool:
    files = (function.__code__.co_filename for part in vars(kind).values() for function in _functions_behind(part))
    return kind.__module__ == "__main__" or any(map(is_users, files))


@functools.cache
def _reach(kind: type, wanted: Names) -> _Reach:
    names, waiting, parts = set(wanted), list(wanted), []
    owners = [owner for owner in kind.__mro__ if owner not in (nn.Module, object)]
    while waiting:
        name = waiting.pop()
        for owner in (owner for owner in owners if name in vars(owner)):
            if _is_users_class(owner):
                parts.append((owner, name))
            for function in _functions_behind(vars(owner)[name]):
                mentioned = _mentioned(function.__code__)
                helpers = (function.__globals__.get(each) for each in mentioned)
                more = mentioned.union(*(_mentioned(each.__code__) for each in helpers if type(each) is FunctionType))
                waiting += more - names
                names |= more
    return _Reach(frozenset(names), tuple(sorted(parts, key=lambda part: (part[0].__qualname__, part[1]))))


def _is_stateless(hook: Any) -> bool:
    return type(hook) is FunctionType and not hook.__closure__ and not is_users(hook.__code__.co_filename)


class ModelState:
    """`description` is equal at two times only if a call at one would read what it reads at the other."""

    def __init__(self, model: object, method: str, left_out: Collection[str] = ()) -> None:
        """`model` may be a list of models, optimizers and functions too. `method` is called beside `forward`.

        `left_out` names attributes of its modules that the description is to do without.
        """
        self._skipped = _OF_EVERY_MODULE.union(left_out).__contains__
        self.weights: list[Tensor] = []
        self.other_tensors: list[Tensor] = []
        self.holders: list[Any] = []
        """The dicts and lists that hold a symbolic number."""
        self.abridged: list[object] = []
        """The arrays and containers that are too long for all their values to be described."""
        self.has_symbols = False
        self._seen: set[int] = set()
        self._found: list[Any] = []
        self._value(model, frozenset({"forward", method}), 0)
        self.description = tuple(self._found)

    def _module(self, module: nn.Module, names: Names, depth: int) -> None:
        if identity(module) in self._seen:
            return
        self._seen.add(identity(module))
        attributes, found = vars(module), self._found
        hooked = [attributes[hooks] for hooks in _HOOKS if attributes[hooks]]
        for holder in (attributes, *hooked):  # a function that it holds may be given the module
            if not _CALLABLES.isdisjoint(map(type, holder.values())):
                names = names.union(*map(_mentioned_by_user, holder.values()))
        names = self._class(type(module), names, depth)
        for name in filterfalse(self._skipped, attributes):
            if type(value := attributes[name]) in ATOMS:
                found.append(value)
            elif name in names or isinstance(value, Tensor):
                self.holders += [attributes] if type(value) in _SYMBOLIC else []
                self._value(value, names, depth + 1)
        for weight in attributes["_parameters"].values():
            if weight is not None and identity(weight) not in self._seen:
                self._seen.add(identity(weight))
                self.weights.append(weight)
                found.append(None if is_lazy(weight) else (weight.requires_grad, weight.dtype, weight.shape))
                if weight._backward_hooks or weight._post_accumulate_grad_hooks:
                    found += len(weight._backward_hooks or ()), len(weight._post_accumulate_grad_hooks or ())
        for buffer in attributes["_buffers"].values():
            self._value(buffer, names, depth + 1)
        for hooks in hooked:
            self._hooks(hooks, names, depth)
        for child in attributes["_modules"].values():
            if child is not None:
                self._module(child, names, depth)

    def _hooks(self, hooks: dict[int, Any], names: Names, depth: int) -> None:
        """A library may add one hook anew in each step, as TRL's DPO does. Its repeats are left to spot checks."""
        distinct = {hook.__code__ if _is_stateless(hook) else key: hook for key, hook in hooks.items()}
        self._found.append(len(distinct))
        for hook in distinct.values():
            self._value(hook, names, depth + 1)

    def _class(self, kind: type, names: Names, depth: int) -> Names:
        reach = _reach(kind, names)
        self._found.append(kind)
        if reach.users_parts and identity(kind) not in self._seen:
            self._seen.add(identity(kind))
            for owner, name in reach.users_parts:
                part = vars(owner)[name]
                for each in list(_functions_behind(part)) or [part]:
                    self._value(each, reach.names, depth + 1)
        return reach.names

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
            found.append((value.shape, value.tobytes() if value.size <= _MOST_VALUES else None))
            self.abridged += [value] * (value.size > _MOST_VALUES)
        elif isinstance(value, nn.Module):
            self._module(value, names, depth)
        elif depth > _DEEPEST or identity(value) in self._seen:
            found.append(kind)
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
        if tensor.numel() > _MOST_VALUES:
            self.abridged.append(tensor)
        else:
            with really():
                self._found.append(tuple(tensor.flatten().tolist()))

    def _parts(self, value: Any, names: Names, depth: int) -> None:
        parts: list[Any] = []
        if isinstance(value, dict | list | tuple | deque | set | frozenset):
            self._found.append(len(value))
            parts = list(value.values() if isinstance(value, dict) else value)
            if len(parts) > _LONGEST:
                parts = [parts[0], parts[-1]]
                self.abridged.append(value)
            self.holders += [value] if type(value) in (dict, list) and _SYMBOLIC & set(map(type, parts)) else []
        elif hasattr(type(value), "__next__"):  # nothing tells how far it has come
            self._found.append(object())
        elif isinstance(value, MethodType):
            names, parts = names | {value.__name__}, [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, FunctionType):
            names, parts = self._function(value, names)
        elif isinstance(value, ModuleType | type):
            is_own = _is_users_class(value) if isinstance(value, type) else is_users(vars(value).get("__file__") or "<")
            self._found.append(value)
            parts = [part for name, part in vars(value).items() if name in names] if is_own else []
        elif not type(value).__module__.startswith(("oomcheck.", "logging")):
            names = self._class(type(value), names | {"__call__", "__getitem__", "__getattr__"}, depth)
            attributes = inspect.getattr_static(value, "__dict__", None) and vars(value)
            parts = [part for name, part in (attributes or {}).items() if name in names or type(part) is bool]
            parts += [getattr(value, name, None) for name in getattr(type(value), "__slots__", ()) if name in names]
        for part in parts:
            self._value(part, names, depth)

    def _function(self, function: FunctionType, names: Names) -> tuple[Names, list[Any]]:
        code = function.__code__
        self._found.append((code.co_filename, code.co_firstlineno))
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # its variable has no value yet
                cells.append(cell.cell_contents)
        if not is_users(code.co_filename):  # a library's wrapper, which may hold one of the user's
            return names, [each for each in cells if isinstance(each, FunctionType | MethodType)]
        read = [function.__globals__[name] for name in _globals_read(code) if name in function.__globals__]
        return names | _mentioned(code), [*cells, *read, function.__defaults__]


@functools.cache
def _globals_read(code: CodeType) -> tuple[str, ...]:
    """The globals that a function, or one that is defined in it, may read."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _globals_read(each))
    return tuple(dict.fromkeys((*own, *inner)))
