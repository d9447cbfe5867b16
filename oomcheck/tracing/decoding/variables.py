"""The numbers, tensors and lists that a running function can reach, and how to move each on by some iterations."""

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, nn

from oomcheck.meta.layouts import Layout, dense_strides
from oomcheck.meta.storage import adopt, is_meta, new_tensor, storage_of
from oomcheck.meta.symbolic.sizes import Size, hint, node_of, simplest
from oomcheck.meta.values.recipes import KnownTensor, Scenario, define, known_tensor, symbols_in

Path = tuple[Hashable, ...]
Setter = Callable[[Any], None]

_DEEPEST, _LONGEST = 14, 512
_OPAQUE = (type, ModuleType, FunctionType, MethodType, nn.Parameter, torch.optim.Optimizer, torch.utils.data.Dataset)


class Variable(NamedTuple):
    path: Path
    value: Any
    assign: Setter | None
    """None inside a tuple."""


class Reading(NamedTuple):
    """A variable at one time. It keeps no tensor alive."""

    sizes: tuple[Size, ...]
    """A number itself, the length of a list, or the shape of a tensor."""
    layout: Layout | None = None
    values: KnownTensor | None = None
    is_number: bool = False
    holds_tensors: bool = False


@contextmanager
def locals_of(frame: FrameType) -> Iterator[Any]:
    """Before Python 3.13 a function's `f_locals` is a copy, which would keep its tensors alive."""
    names = frame.f_locals
    try:
        yield names
    finally:
        if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            names.clear()


def assign_local(frame: FrameType, names: Any, name: str, value: Any) -> None:
    names[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def variables_of(frame: FrameType) -> Iterator[Variable]:
    """Its locals and the globals that it names, and all that they hold. Each tensor and list comes once."""
    seen: set[int] = set()
    with locals_of(frame) as names:
        for name in list(names):
            yield from _within((name,), names[name], functools.partial(assign_local, frame, names, name), seen)
        for name in frame.f_code.co_names if names is not frame.f_globals else ():
            if name in frame.f_globals:
                assign = functools.partial(frame.f_globals.__setitem__, name)
                yield from _within((f"global {name}",), frame.f_globals[name], assign, seen)


def _within(path: Path, value: Any, assign: Setter | None, seen: set[int]) -> Iterator[Variable]:
    kind = type(value)
    if kind is int or kind is SymInt:
        yield Variable(path, value, assign)
        return
    if value is None or id(value) in seen or issubclass(kind, _OPAQUE) or len(path) > _DEEPEST:
        return
    seen.add(id(value))
    if issubclass(kind, Tensor):
        yield Variable(path, value, assign)
    elif issubclass(kind, list | tuple):
        for index, item in enumerate(value if len(value) <= _LONGEST else ()):
            setter = functools.partial(value.__setitem__, index) if kind is list else None
            yield from _within((*path, index), item, setter, seen)
        yield Variable(path, value, assign)
    elif not kind.__module__.startswith(("oomcheck.", "logging", "tqdm")):
        parts: Any = value if issubclass(kind, dict) else getattr(value, "__dict__", {})
        for key, item in list(parts.items()) if len(parts) <= _LONGEST else ():
            if type(key) in (str, int) and key != "__builtins__":
                yield from _within((*path, key), item, functools.partial(parts.__setitem__, key), seen)


def read(value: Any) -> Reading:
    if isinstance(value, list | tuple):
        return Reading((len(value),), holds_tensors=bool(value) and isinstance(value[-1], Tensor))
    if not isinstance(value, Tensor):
        return Reading((simplest(value),), is_number=True)
    if type(value) is not Tensor or not is_meta(value):
        return Reading(tuple(value.shape), holds_tensors=True)
    layout = Layout.of(value)
    return Reading(layout.shape, layout, None if value.is_floating_point() else known_tensor(value), holds_tensors=True)


def steady_change(first: Sequence[Size], second: Sequence[Size], third: Sequence[Size]) -> list[Size] | None:
    """By how much each size changes in one iteration, or None if that differs from one to the next."""
    if not len(first) == len(second) == len(third):
        return None
    if any(hint(c) - hint(b) != hint(b) - hint(a) for a, b, c in zip(first, second, third, strict=True)):
        return None
    return [0 if hint(b) == hint(c) else simplest(c - b) for b, c in zip(second, third, strict=True)]


def can_move(variable: Variable, latest: Reading) -> bool:
    if isinstance(variable.value, Tensor):
        return latest.layout is not None
    return latest.is_number or isinstance(variable.value, list) or variable.assign is not None


def move_on(variable: Variable, readings: Sequence[Reading], iterations: Size) -> None:
    """Gives a variable what it would hold so many iterations later, going by three readings of it."""
    value, change = variable.value, steady_change(*(each.sizes for each in readings))
    if change is None:
        return
    if isinstance(value, Tensor):
        _move_tensor(value, readings, change, iterations)
    elif not hint(change[0]):
        return
    elif isinstance(value, list):
        value.extend(value[-change[0] :] * int(iterations))
    elif variable.assign and isinstance(value, tuple):
        variable.assign(value + value[-change[0] :] * int(iterations))
    elif variable.assign:
        variable.assign(value + change[0] * iterations)


def _move_tensor(tensor: Tensor, readings: Sequence[Reading], change: Sequence[Size], iterations: Size) -> None:
    layouts = [each.layout for each in readings if each.layout]
    if len(layouts) < len(readings):
        return
    now, grows = layouts[-1], [dim for dim, step in enumerate(change) if hint(step)]
    if grows:
        shape = tuple(size + step * iterations for size, step in zip(now.shape, change, strict=True))
        strides, offset = dense_strides(shape), 0
        if steps := steady_change(*((*each.strides, each.offset) for each in layouts)):
            places = zip((*now.strides, now.offset), steps, strict=True)
            *strides, offset = (place + step * iterations for place, step in places)  # type: ignore[assignment]
        with torch._C._DisableTorchDispatch():
            adopt(tensor, new_tensor(Layout(shape, tuple(strides), offset, now.dtype), storage_of(tensor), False))
    before, latest = readings[-2].values, readings[-1].values
    if latest and len(grows) == 1:
        _extend_values(tensor, latest, grows[0])
    elif grows:
        storage_of(tensor).value = None
    elif before and latest and before.recipe is not latest.recipe and tensor.dtype is not torch.bool:
        _count_on(tensor, before, latest, iterations)


def _at(size: Size, scenario: Scenario) -> int:
    return node_of(size).evaluate(dict(scenario.shape)) if type(size) is SymInt else int(size)


def _extend_values(tensor: Tensor, old: KnownTensor, dim: int) -> None:
    """A mask goes on as it ends, and positions count on."""
    length = tensor.shape[dim]

    def compute(scenario: Scenario) -> Tensor:
        values = old.at(scenario).movedim(dim, -1).long()
        steps = torch.arange(1, _at(length, scenario) - values.shape[-1] + 1)
        added = values[..., -1:] + (values[..., -1:] - values[..., -2:-1]) * steps
        return torch.cat([values, added], -1).movedim(-1, dim)

    define(tensor, compute, old.symbols, old.recipe.origin)


def _count_on(tensor: Tensor, before: KnownTensor, latest: KnownTensor, iterations: Size) -> None:
    """A position that is kept on the card, as a static cache keeps its length."""

    def compute(scenario: Scenario) -> Tensor:
        now = latest.at(scenario)
        return now + (now - before.at(scenario)) * _at(iterations, scenario)

    define(tensor, compute, latest.symbols | symbols_in(iterations), latest.recipe.origin)
