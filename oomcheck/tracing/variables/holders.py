"""Shows frames, containers, functions and objects alike, as mappings from keys to what they hold."""

import contextlib
import ctypes
import functools
import inspect
import numbers
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from oomcheck.locations import is_users, is_users_module
from oomcheck.tracing.variables import iterators

DEFAULTS = "default arguments"
"""The key under which a function's default arguments are found."""
_MOST_ITEMS, _MOST_ENTRIES = 64, 4096
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_modules", "_buffers"}
_OPAQUE_MODULES = ("oomcheck.", "torch.distributed", "torch._")
_SELF_RELIANT = re.compile(r"(queue|threading|concurrent|logging|tqdm|rich|.*lightning.*\.callbacks\.progress)(\.|$)")
"""The modules of classes that rely on their own counts, as on the number of a bar or of a thread's next item."""


@contextlib.contextmanager
def locals_of(frame: FrameType) -> Iterator[Any]:
    """Before Python 3.13 a function's `f_locals` is a copy, which would keep its tensors alive."""
    names = frame.f_locals
    try:
        yield names
    finally:
        if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            names.clear()


def belongs_to_user(value: Any) -> bool:
    """Whether a value's class is or derives from one of the user's.

    A plain container counts too, since it belongs to whoever holds it.
    """
    if type(value).__module__ in ("builtins", "collections", "argparse", "types"):
        return True
    # `fully_shard` gives a module a new class, which derives from its own.
    return any(is_users_module(each.__module__) for each in type(value).__mro__[:-1])


def _are_records(items: Iterable[Any]) -> bool:
    """Whether the items are records, as a dataset's annotations or a sampler's batches are, and so hold no counter."""
    return set(map(type, items)) in ({dict}, {list})


@functools.cache
def _is_self_reliant(kind: type) -> bool:
    return any(_SELF_RELIANT.match(each.__module__) for each in kind.__mro__)


def parts_of(value: Any, whole: int) -> Any:
    """A mapping or a sequence of what a value holds, which writes through to it where that can be done.

    A container of up to `whole` items is entered whatever they are.
    """
    if isinstance(value, dict):
        is_small = len(value) <= max(whole, _MOST_ITEMS) or (
            len(value) <= _MOST_ENTRIES and not _are_records(value.values())
        )
        return value if is_small else None
    if isinstance(value, list | tuple):
        return value if len(value) <= whole or (len(value) <= _MOST_ITEMS and not _are_records(value)) else None
    kind: type = type(value)
    if isinstance(value, Tensor | numbers.Number | str):
        return None
    if _is_self_reliant(kind):  # but a progress bar that the script updates by hand may be its count of the steps
        is_manual_bar = getattr(value, "iterable", True) is None and hasattr(value, "n")
        return Attributes(value, ["n"]) if is_manual_bar else None
    if kind in iterators.WRAPPERS:
        return iterators.sources(value)
    if isinstance(value, GeneratorType) and (frame := value.gi_frame):
        is_self_reliant = _SELF_RELIANT.match(frame.f_globals.get("__name__", ""))
        return iterators.sources(value) if is_self_reliant else Locals(frame, iterators.sources(value))
    if isinstance(value, FunctionType):
        return _Cells(value) if is_users(value.__code__.co_filename) else None
    if isinstance(value, MethodType):
        return {"self": value.__self__} if belongs_to_user(value.__self__) else None
    if isinstance(value, functools.partial):
        return Attributes(value, ["func", "args", "keywords"])
    if isinstance(value, ModuleType):
        return vars(value) if is_users(vars(value).get("__file__") or "<") else None
    if isinstance(value, type):
        return Attributes(value, list(vars(value))) if is_users_module(value.__module__) else None
    if kind.__module__.startswith(_OPAQUE_MODULES) and not belongs_to_user(value):
        return {"_modules": value._modules} if isinstance(value, nn.Module) else None  # a wrapper, such as FSDP's
    if kind.__dictoffset__:
        return vars(value)
    return Attributes(value, kind.__slots__) if hasattr(kind, "__slots__") and belongs_to_user(value) else None


class Locals:
    """A frame's local variables by their names, and by numbers the `held` iterators that have no name."""

    def __init__(self, frame: FrameType, held: Sequence[Any] = ()) -> None:
        self._frame, self._held = frame, held

    def items(self) -> list[tuple[str | int, Any]]:
        with locals_of(self._frame) as names:
            unnamed = (each for each in self._held if all(each is not value for value in names.values()))
            return [*names.items(), *enumerate(unnamed)]

    def __getitem__(self, name: str | int) -> Any:
        if isinstance(name, int):
            return dict(self.items())[name]
        with locals_of(self._frame) as names:
            return names[name]

    def __setitem__(self, name: str, value: Any) -> None:
        with locals_of(self._frame) as names:
            names[name] = value
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))


class _Cells:
    """A function's closure cells by their numbers, with its attributes and its defaults."""

    def __init__(self, function: FunctionType) -> None:
        self._cells = function.__closure__ or ()
        self._others = {"attributes": vars(function), DEFAULTS: function.__defaults__}

    def items(self) -> Iterator[tuple[int | str, Any]]:
        yield from ((name, each) for name, each in self._others.items() if each)
        for index, cell in enumerate(self._cells):
            with contextlib.suppress(ValueError):  # its variable has no value yet
                yield index, cell.cell_contents

    def __getitem__(self, key: int | str) -> Any:
        return dict(self.items())[key]

    def __setitem__(self, index: int, value: Any) -> None:
        self._cells[index].cell_contents = value


class Attributes:
    """The named attributes of a class or an object, as a mapping."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner, self._names = owner, [names] if isinstance(names, str) else names

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self._names]

    def __getitem__(self, name: str) -> Any:
        return vars(self._owner)[name] if isinstance(self._owner, type) else getattr(self._owner, name, None)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


def entries(value: Any, parts: Any) -> Iterator[tuple[Hashable, Any]]:
    """The keys and values among a value's parts whose keys can go into a path."""
    is_module = isinstance(value, nn.Module)
    if is_module and type(value).__module__.startswith("torch.nn.modules") and not value._modules:
        return
    for key, part in enumerate(parts) if isinstance(parts, list | tuple) else list(parts.items()):
        if type(key) is int or (
            type(key) is str and not key.startswith("__") and not (is_module and key in _OF_EVERY_MODULE)
        ):
            yield key, part
