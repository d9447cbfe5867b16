"""The sizes of a decoding loop's variables, which may be symbols, and how its tensors are moved on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, nn

from oomcheck.meta.layouts import Layout, dense_strides
from oomcheck.meta.storage import adopt, is_meta, new_tensor, storage_of
from oomcheck.meta.symbolic.sizes import Size, hint, node_of, simplest
from oomcheck.meta.values.recipes import KnownTensor, Scenario, define, known_tensor, symbols_in


class VariableState(NamedTuple):
    """A variable at one time. It keeps no tensor alive."""

    sizes: tuple[Size, ...]
    """A number itself, the length of a list, or the shape of a tensor."""
    layout: Layout | None = None
    values: KnownTensor | None = None
    is_number: bool = False
    holds_tensors: bool = False


def read(value: Any) -> VariableState | None:
    """The state of a variable. None for anything but an integer, a list, a tuple or a tensor that is no weight."""
    if issubclass(type(value), list | tuple):
        return VariableState((len(value),), holds_tensors=bool(value) and isinstance(value[-1], Tensor))
    if type(value) in (int, SymInt):
        return VariableState((simplest(value),), is_number=True)
    if not issubclass(type(value), Tensor) or isinstance(value, nn.Parameter):
        return None
    if type(value) is not Tensor or not is_meta(value):
        return VariableState(tuple(value.shape), holds_tensors=True)
    layout = Layout.of(value)
    return VariableState(
        layout.shape, layout, None if value.is_floating_point() else known_tensor(value), holds_tensors=True
    )


def steady_change(first: Sequence[Size], second: Sequence[Size], third: Sequence[Size]) -> list[Size] | None:
    """By how much each size changes in one iteration, or None if that differs from one to the next."""
    if not len(first) == len(second) == len(third):
        return None
    if any(hint(c) - hint(b) != hint(b) - hint(a) for a, b, c in zip(first, second, third, strict=True)):
        return None
    return [0 if hint(b) == hint(c) else simplest(c - b) for b, c in zip(second, third, strict=True)]


def move_tensor(tensor: Tensor, readings: Sequence[VariableState], change: Sequence[Size], iterations: Size) -> None:
    """Gives a tensor, in place, the shape and the values that it would have so many iterations later."""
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
    """Gives a lengthened tensor its values along `dim`: a mask goes on as it ends, and positions count on."""
    length = tensor.shape[dim]

    def compute(scenario: Scenario) -> Tensor:
        values = old.at(scenario).movedim(dim, -1).long()
        steps = torch.arange(1, _at(length, scenario) - values.shape[-1] + 1)
        added = values[..., -1:] + (values[..., -1:] - values[..., -2:-1]) * steps
        return torch.cat([values, added], -1).movedim(-1, dim)

    define(tensor, compute, old.symbols, old.recipe.origin)


def _count_on(tensor: Tensor, before: KnownTensor, latest: KnownTensor, iterations: Size) -> None:
    """Moves a counter on the card on by so many iterations, such as the length that a static cache keeps."""

    def compute(scenario: Scenario) -> Tensor:
        now = latest.at(scenario)
        return now + (now - before.at(scenario)) * _at(iterations, scenario)

    define(tensor, compute, latest.symbols | symbols_in(iterations), latest.recipe.origin)
