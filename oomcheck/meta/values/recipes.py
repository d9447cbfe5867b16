"""The values of meta tensors, where they can be known: masks, lengths, positions and other constants.

Nothing is computed until the model reads a value. Until then a storage only remembers the recipe that fills it, in
terms of the symbols, so that it can be computed on the CPU at the traced shape and at others.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import SymFloat, SymInt, Tensor
from torch.utils._pytree import tree_leaves

from oomcheck.meta.layouts import Layout
from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.meta.symbolic.sizes import node_of

AUTOCAST_KEY: Any = torch._C._parse_dispatch_key("AutocastPrivateUse1")
"""A dispatch key above autograd that nothing else uses. Our copy of CUDA autocast runs on it."""
AUTOCAST_KEYS = torch._C.DispatchKeySet(AUTOCAST_KEY)
_LARGEST_BYTES, _LARGEST_FLOAT_BYTES = 1 << 28, 1 << 26
_MOST_KEPT_BYTES = 1 << 28
_LARGEST_COPY = 1 << 24
_DEEPEST = 150
_DISTINCT_FILLS = 127
"""As many as the narrowest integer holds."""
_IN_NUMPY = (torch.bool, torch.uint8, torch.int8, torch.short, torch.int, torch.long, torch.float, torch.double)
_LEFT_OUT = ("device", "generator", "pin_memory")
_UNFILLED = {f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")}


class Origin(Flag):
    CONSTANT = 0
    LENGTHS = auto()
    """The lengths of the samples."""
    STAND_IN = auto()
    """Integer inputs, which are taken to be all ones."""
    RANDOM = auto()
    DRAWN = auto()
    """One number that a script's own loop drew on the card. Only that loop is told its value."""
    ROUTING = auto()
    DATA = auto()
    """A real batch of a script. Its values are known at its own shape alone."""
    ORDINARY = auto()
    """Unknown values in a script's own loop, which are taken to be all ones."""
    HISTORY = auto()
    """What earlier steps left. A later step has another value."""


class Scenario(NamedTuple):
    """Where a recipe is computed."""

    shape: tuple[tuple[str, int], ...]
    draw: float = 1.0
    """Where in their range random numbers come out, from 0 to 1."""
    fill: int | None = 1
    """What made-up integer inputs hold. With None, neighbours differ."""
    given: tuple[tuple[Any, Any], ...] = ()
    """For a hollow call: the recipe of each of the traced call's arguments, with the one that takes its place."""


class UnknownValue(Exception):
    """The recipe cannot be computed here."""


@contextmanager
def really() -> Iterator[None]:
    """Runs operators on the CPU, unseen by the trace, and whatever the job's default device."""
    ours = torch._C._ExcludeDispatchKeyGuard(AUTOCAST_KEYS)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), ours, torch.no_grad():
        yield


def _number(value: Any, shape: Mapping[str, int]) -> Any:
    if isinstance(value, SymInt):
        return node_of(value).evaluate(shape)
    if isinstance(value, SymFloat) and (ratio := node_of(value).ratio):
        return ratio[0].evaluate(shape) / ratio[1].evaluate(shape)
    return float(value) if isinstance(value, SymFloat) else value


def _window(storage: Tensor, layout: Layout, shape: Mapping[str, int]) -> Tensor:
    """A real tensor with this layout at this shape, on the memory of `storage`."""
    sizes, strides = ([_number(size, shape) for size in sizes] for sizes in (layout.shape, layout.strides))
    typed = torch.empty(0, dtype=layout.dtype)
    return typed.set_(storage.untyped_storage(), _number(layout.offset, shape), sizes, strides)


class Recipe:
    """The contents of one storage."""

    __slots__ = ("compute", "depth", "origin", "symbols")

    def __init__(
        self, compute: Callable[[Scenario], Tensor], symbols: frozenset[str], origin: Origin, depth: int = 0
    ) -> None:
        self.compute, self.symbols, self.origin, self.depth = compute, symbols, origin, depth

    def storage(self, scenario: Scenario) -> Tensor:
        return _computed.get(self, scenario)


class _Computed:
    """The storages that were last computed, up to a limit in bytes."""

    def __init__(self) -> None:
        self._storages: OrderedDict[tuple[Recipe, Scenario], Tensor] = OrderedDict()
        self._bytes = 0

    def get(self, recipe: Recipe, scenario: Scenario) -> Tensor:
        key = recipe, scenario
        if key not in self._storages:
            self._storages[key] = storage = recipe.compute(scenario)
            self._bytes += storage.nbytes
            while self._bytes > _MOST_KEPT_BYTES and len(self._storages) > 1:
                self._bytes -= self._storages.popitem(last=False)[1].nbytes
        self._storages.move_to_end(key)
        return self._storages[key]


_computed = _Computed()


class KnownTensor(NamedTuple):
    """A tensor whose values are known."""

    recipe: Recipe
    layout: Layout

    def at(self, scenario: Scenario) -> Tensor:
        with really():
            return self.really_at(scenario)

    def really_at(self, scenario: Scenario) -> Tensor:
        """The values in a scenario, as `at` gives them, for a caller that is inside `really` already."""
        try:
            return _window(self.recipe.storage(scenario), self.layout, dict(scenario.shape))
        except (RuntimeError, IndexError, ValueError, KeyError) as error:
            raise UnknownValue from error

    @property
    def symbols(self) -> frozenset[str]:
        return self.recipe.symbols | symbols_in(tuple(self.layout))


def symbols_in(value: Any) -> frozenset[str]:
    if isinstance(value, KnownTensor):
        return value.symbols
    if isinstance(value, SymInt | SymFloat):
        nodes: Any = [value.node] if isinstance(value, SymInt) else node_of(value).sources
        return frozenset().union(*(node.symbols for node in nodes))
    return frozenset().union(*map(symbols_in, value)) if isinstance(value, list | tuple) else frozenset()


def known_tensor(tensor: Tensor) -> KnownTensor | None:
    """The recipe and layout of a tensor, or None if its values are unknown or it is real and too large to copy."""
    if is_meta(tensor):
        recipe = storage_of(tensor).value
        return recipe and KnownTensor(recipe, Layout.of(tensor))
    if tensor.numel() * tensor.dtype.itemsize > _LARGEST_COPY:
        return None
    with really():
        copy = tensor.detach().clone()
    return KnownTensor(Recipe(lambda _: copy, frozenset(), Origin.CONSTANT), Layout.of(copy))


def data_in(tensor: Tensor) -> Tensor | None:
    """A real tensor with the values of data that was put on the card, or None. The trace takes no note of this."""
    known = known_tensor(tensor)
    if known is None or known.symbols or known.recipe.origin & ~Origin.DATA:
        return None
    try:
        return known.at(Scenario(()))
    except UnknownValue:
        return None


def as_numbers(array: Tensor | np.ndarray) -> np.ndarray | None:
    """NumPy's view of a plain array of real numbers or flags, or of such data on the card."""
    if isinstance(array, np.ndarray):
        return np.asarray(array) if array.dtype.kind in "biuf" else None
    is_plain = type(array) is Tensor and array.layout is torch.strided and array.dtype in _IN_NUMPY
    real = data_in(array) if is_plain and is_meta(array) else array if is_plain else None
    with really():
        return None if real is None else real.detach().numpy()


def _unknown(tensor: Tensor) -> KnownTensor:
    def compute(_: Scenario) -> Tensor:
        raise UnknownValue

    return KnownTensor(Recipe(compute, frozenset(), Origin.CONSTANT), Layout.of(tensor))


def _shape_only(tensor: Tensor) -> KnownTensor:
    """Stands in for the argument of an operator such as `ones_like`."""
    layout = Layout.of(tensor)._replace(strides=(0,) * tensor.dim(), offset=0)
    return KnownTensor(Recipe(lambda _: torch.zeros(16, dtype=torch.uint8), frozenset(), Origin.CONSTANT), layout)


def _stored(values: Tensor, layout: Layout, scenario: Scenario) -> Tensor:
    """A real storage of bytes that holds these values in this layout."""
    shape = dict(scenario.shape)
    storage = torch.zeros(_number(layout.nbytes, shape), dtype=torch.uint8)
    _window(storage, layout, shape).copy_(values)
    return storage


def define(tensor: Tensor, compute: Callable[[Scenario], Tensor], symbols: frozenset[str], origin: Origin) -> Tensor:
    """Gives a new meta tensor its values."""
    layout = Layout.of(tensor)
    needed = symbols | symbols_in(layout.shape)
    storage_of(tensor).value = Recipe(lambda scenario: _stored(compute(scenario), layout, scenario), needed, origin)
    return tensor


def made_up(tensor: Tensor, most: int | None = None) -> Tensor:
    """Gives an integer input the values that stand in for real ones: ones, or the `most` that it can hold."""
    sizes = Layout.of(tensor).shape

    def compute(scenario: Scenario) -> Tensor:
        if most is not None or scenario.fill is not None:
            return torch.tensor(scenario.fill if most is None else most)
        shape = torch.Size(_number(size, dict(scenario.shape)) for size in sizes)
        return (torch.arange(shape.numel()) % _DISTINCT_FILLS).view(shape)

    return define(tensor, compute, frozenset(), Origin.STAND_IN)


class KnownCall:
    """An operator applied to known values."""

    def __init__(self, operator: Any, args: Any, kwargs: Mapping[str, Any], *, reads_values: bool = True) -> None:
        self.operator, self.sources, self.reads_values = operator, list[KnownTensor](), reads_values
        self.args = self._remember(args)
        self.kwargs = {name: self._remember(value) for name, value in kwargs.items() if name not in _LEFT_OUT}
        self.symbols = symbols_in([self.args, list(self.kwargs.values())])
        self.depth = 1 + max((source.recipe.depth for source in self.sources), default=0)
        self.origin = Origin.CONSTANT
        for source in self.sources:
            self.origin |= source.recipe.origin

    def _remember(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.sources.append((known_tensor(value) or _unknown(value)) if self.reads_values else _shape_only(value))
            return self.sources[-1]
        return [self._remember(item) for item in value] if isinstance(value, list | tuple) else value

    def _run(self, scenario: Scenario, first: Tensor | None = None) -> Any:
        shape = dict(scenario.shape)

        def actual(value: Any) -> Any:
            if isinstance(value, KnownTensor):
                return _window(value.recipe.storage(scenario), value.layout, shape)
            return [actual(item) for item in value] if isinstance(value, list) else _number(value, shape)

        if self.operator._schema.name in _UNFILLED:
            return torch.zeros(())
        args = actual(self.args) if first is None else [first, *actual(self.args[1:])]
        kwargs = {name: actual(value) for name, value in self.kwargs.items()}
        if torch.Tag.nondeterministic_seeded not in self.operator.tags:
            return self.operator(*args, **kwargs)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return self.operator(*args, **kwargs)

    def _recipe(self, compute: Callable[[Scenario], Tensor]) -> Recipe | None:
        return Recipe(compute, self.symbols, self.origin, self.depth) if self.depth < _DEEPEST else None

    def result(self, index: int, layout: Layout) -> Recipe | None:
        """The recipe of the call's result at `index`, or None if the chain of recipes is too deep."""

        def compute(scenario: Scenario) -> Tensor:
            limit = _LARGEST_FLOAT_BYTES if layout.dtype.is_floating_point else _LARGEST_BYTES
            if _number(layout.nbytes, dict(scenario.shape)) > limit:
                raise UnknownValue
            return _stored(tree_leaves(self._run(scenario))[index], layout, scenario)

        return self._recipe(compute)

    def mutated(self) -> Recipe | None:
        """The storage of the first argument after the call has written to it."""
        target = self.sources[0]

        def compute(scenario: Scenario) -> Tensor:
            storage = target.recipe.storage(scenario).clone()
            self._run(scenario, _window(storage, target.layout, dict(scenario.shape)))
            return storage

        return self._recipe(compute)


def set_result(tensor: Tensor, operator: Any, args: Any, kwargs: Mapping[str, Any], index: int) -> None:
    """Gives a meta tensor the values of one of an operator's results, if those of its arguments are known."""
    given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    if all(not is_meta(value) or storage_of(value).value for value in given):
        storage_of(tensor).value = KnownCall(operator, args, kwargs).result(index, Layout.of(tensor))
