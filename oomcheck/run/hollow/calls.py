"""One call of a model or an optimizer: what a traced one was given and gave back, and how to repeat it hollow."""

import copy
import ctypes
import functools
import hashlib
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomcheck.meta.layouts import Layout
from oomcheck.meta.recorder import RecordedAllocation
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import Device, Storage, is_meta, is_static, local_part, new_tensor, storage_of
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.meta.values import reading
from oomcheck.meta.values.recipes import KnownTensor, Origin, Recipe, Scenario, UnknownValue, known_tensor, really
from oomcheck.run.hollow.symbols import Values
from oomcheck.tracing.dispatch.state import Dispatch
from oomcheck.tracing.variables.trees import Tree, rebuilt

_MOST_AGREED = 8


class Arguments(NamedTuple):
    """What decides whether a traced call stands for this one."""

    key: Hashable
    """What must be equal in the two calls."""
    numbers: tuple[int, ...]
    """The sizes of its tensors and its numbers that vary, which must fit the traced call's symbols and guards."""
    tensors: Sequence[Tensor]
    state: Callable[[], Sequence[Tensor]] = tuple
    """Gives the model's tensors that are no weights. Holding them would keep those alive that the call replaces."""


class Blank(NamedTuple):
    """How to make a tensor like one that a traced call left, with nothing computed."""

    layout: Layout
    is_static: bool
    device: Device
    allocation: RecordedAllocation | None
    """None if the call did not allocate it."""
    wrapper: Any = None
    """For a sharded tensor, its class and the rest of it."""

    @classmethod
    def of(cls, tensor: Tensor, made: set[RecordedAllocation]) -> "Blank":
        local = local_part(tensor)
        buffer = storage_of(local)
        allocation = buffer.allocation and buffer.allocation.actual
        wrapper = None if local is tensor else (type(tensor), tensor._spec)  # type: ignore[attr-defined]
        layout = Layout.of(local)
        return cls(layout, is_static(layout), buffer.device, allocation if allocation in made else None, wrapper)


class Maker:
    """Makes the tensors of one hollow call or backward pass. Those that shared their memory do so again."""

    def __init__(self, tracing: Tracing, values: Values) -> None:
        self._recorder, self._values = tracing.recorder, values
        self._buffers: dict[RecordedAllocation, Storage] = {}

    def make(self, blank: Blank, buffer: Storage | None = None) -> Tensor:
        """A tensor like the blank, with nothing computed. Call this with the dispatch mode off."""
        layout = blank.layout if blank.is_static else self._values.layout(blank.layout)
        tensor = new_tensor(layout, buffer or self._buffer(blank), not layout.offset)
        return blank.wrapper[0](tensor, blank.wrapper[1], requires_grad=False) if blank.wrapper else tensor

    def _buffer(self, blank: Blank) -> Storage:
        traced = blank.allocation
        if traced is None:
            return Storage(None, None, blank.device)
        if (buffer := self._buffers.get(traced)) is None:
            request = traced.request
            if type(request.size) is not int:
                shape = tuple(map(self._values.of, request.shape))
                request = request._replace(size=self._values.of(request.size), shape=shape)
            buffer = self._buffers[traced] = Storage(
                self._recorder, self._recorder.repeat(traced, request), blank.device
            )
            buffer.card = traced.card
        return buffer


class _Output(NamedTuple):
    blank: Blank | None = None
    requires_grad: bool = False
    values: Recipe | None = None
    argument: int | None = None
    """The argument that it is, or with a `blank` shares its memory with."""
    same: Any = None
    """Gives a tensor that is returned as it is, such as a weight."""
    classes: int = 0


@dataclass(eq=False)
class TracedCall:
    key: Hashable
    pattern: list[Size]
    """`Arguments.numbers` in terms of symbols."""
    inputs: list[Recipe | None]
    """What holds the values of each argument while the call runs."""
    offsets: list[int]
    readings: list[reading.Reading] = field(default_factory=list)
    state_values: list[Any] = field(default_factory=list)
    outline: Hashable = None
    outputs: list[_Output] = field(default_factory=list)
    held: int = 0
    """The bytes that it left for its backward pass, beyond its outputs."""
    _agreed: deque[Hashable] = field(default_factory=lambda: deque(maxlen=_MOST_AGREED))
    """The latest data at which all the readings held. One batch may be fed many times, and have thousands."""

    @classmethod
    def begin(cls, key: Hashable, pattern: list[Size], tensors: Sequence[Tensor]) -> "TracedCall":
        """Marks the arguments' values as data, in such a way that a later call can put its own in their place."""
        offsets = [hint(tensor.storage_offset()) for tensor in tensors]
        return cls(key, pattern, [_as_data(tensor) for tensor in tensors], offsets)

    def end(self, result: Any, arguments: Arguments, made: set[RecordedAllocation]) -> list[Tensor] | None:
        """Takes note of the result, and gives its tensors. None if it cannot be repeated."""
        tree = Tree(result, pins_floats=True)
        if not tree.is_whole or any(type(each) not in (Tensor, torch.nn.Parameter) for each in tree.tensors):
            return None
        self.outline, self.outputs = tree.outline, [_output(each, arguments.tensors, made) for each in tree.tensors]
        self.state_values = _values_in(arguments.state()) if self.readings else []
        return tree.tensors

    @property
    def reads_counts(self) -> bool:
        """Whether it read more than yes, no or a length from its arguments' values, so that a size may follow them."""
        return any(each.is_count for each in self.readings)

    def reads_the_same(self, tracing: Tracing, arguments: Arguments, values: Values) -> bool:
        """Whether every value that the traced call read would come out the same for these arguments."""
        if self._needs_values and self.offsets != [hint(tensor.storage_offset()) for tensor in arguments.tensors]:
            return False
        if not self.readings:
            return True
        if _values_in(arguments.state()) != self.state_values:
            return False
        scenario = self._scenario(tracing, arguments, values)
        data = scenario.shape, tuple(_digest(source, scenario) for source in self._sources)
        if data not in self._agreed:
            tracing.part(Dispatch).operators += len(self.readings)
            if not all(each.holds_at(scenario) for each in self.readings if each.is_data):
                return False
            self._agreed.append(data)
        return True

    @functools.cached_property
    def _sources(self) -> set[Recipe]:
        return {each.source.recipe for each in self.readings if each.is_data}

    @property
    def _needs_values(self) -> bool:
        return any(each.is_data for each in self.readings) or any(each.values for each in self.outputs)

    def _scenario(self, tracing: Tracing, arguments: Arguments, values: Values) -> Scenario:
        known = (
            known_tensor(tensor) if own else None for tensor, own in zip(arguments.tensors, self.inputs, strict=True)
        )
        given = tuple((own, new and new.recipe) for own, new in zip(self.inputs, known, strict=True) if own)
        return Scenario(tuple({**tracing.shape, **values}.items()), given=given)

    def repeat(self, tracing: Tracing, arguments: Arguments, values: Values) -> Any:
        """The result, with tensors of the right sizes and a graph of one node."""
        scenario = self._scenario(tracing, arguments, values) if any(each.values for each in self.outputs) else None
        maker, fresh = Maker(tracing, values), [each for each in self.outputs if each.blank]

        def make() -> list[Tensor]:
            with torch._C._DisableTorchDispatch():
                return [_made(maker, each, arguments.tensors, scenario) for each in fresh]

        if any(each.requires_grad for each in fresh):
            trained = [tensor for tensor in arguments.tensors if tensor.requires_grad]
            with torch.enable_grad():
                made = iter(_Hollow.apply(make, [each.requires_grad for each in fresh], _anchor(), *trained))
        else:
            made = iter(make())
        tensors = [
            next(made) if each.blank else each.same() if each.same else arguments.tensors[each.argument or 0]
            for each in self.outputs
        ]
        return rebuilt(self.outline, tensors, values.evaluate)


def _as_data(tensor: Tensor) -> Recipe | None:
    """Marks an argument's known values as data, in a recipe that a scenario can give other values.

    None if it has none.
    """
    buffer = storage_of(tensor) if type(tensor) is Tensor and is_meta(tensor) else None
    if buffer is None:
        return None
    buffer.most_set = None  # a later call's argument may have more
    if (own := buffer.value) is None:
        return None

    def compute(scenario: Scenario) -> Tensor:
        source = dict(scenario.given).get(recipe, own)
        if source is None:
            raise UnknownValue
        return source.storage(scenario if source is own else scenario._replace(given=()))

    buffer.value = recipe = Recipe(compute, own.symbols, own.origin | Origin.DATA, own.depth + 1)
    return recipe


def _digest(source: Recipe, scenario: Scenario) -> Hashable:
    """A hash of all the recipe's values. Where they cannot be known, it equals no other."""
    try:
        values = KnownTensor(source, Layout((), (), 0, torch.uint8)).at(scenario).untyped_storage()
    except UnknownValue:
        return object()
    return hashlib.sha1(ctypes.string_at(values.data_ptr(), values.nbytes())).digest()


def _values_in(tensors: Sequence[Tensor]) -> list[Any]:
    """The recipes of a model's tensors.

    Its own counter, such as BatchNorm's, is left out, since what it reads from one is a guess in any case.
    """
    recipes = (storage_of(tensor).value for tensor in tensors if type(tensor) is Tensor and is_meta(tensor))
    return [None if each and Origin.HISTORY in each.origin else each for each in recipes]


def _output(tensor: Tensor, arguments: Sequence[Tensor], made: set[RecordedAllocation]) -> _Output:
    """How a hollow call is to make or find this output of a traced one."""
    if (same := next((at for at, each in enumerate(arguments) if each is tensor), None)) is not None:
        return _Output(argument=same)
    if not is_meta(tensor):
        with really():
            kept = tensor.detach().clone()
        return _Output(same=lambda: copy.deepcopy(kept))
    if isinstance(tensor, torch.nn.Parameter):
        return _Output(same=weakref.ref(tensor))
    buffer = storage_of(tensor)
    shared = next((at for at, each in enumerate(arguments) if is_meta(each) and storage_of(each) is buffer), None)
    values = buffer.value if shared is None else None
    return _Output(Blank.of(tensor, made), tensor.requires_grad, values, shared, classes=buffer.classes)


def _made(maker: Maker, output: _Output, arguments: Sequence[Tensor], scenario: Scenario | None) -> Tensor:
    assert output.blank
    shared = None if output.argument is None else arguments[output.argument]
    tensor = maker.make(output.blank, storage_of(shared) if shared is not None and is_meta(shared) else None)
    storage_of(tensor).classes = output.classes
    if (traced := output.values) and scenario:
        storage_of(tensor).value = Recipe(lambda _: traced.storage(scenario), frozenset(), traced.origin)
    return tensor


def _anchor() -> Tensor:
    """A leaf that stands for the weights, so that the outputs need a gradient."""
    with torch._C._DisableTorchDispatch():
        return new_tensor(Layout((), (), 0, torch.float32), Storage(None, None, Device.GPU), True).requires_grad_()


class _Hollow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Any, differentiable: list[bool], anchor: Tensor, *inputs: Tensor) -> Any:
        ctx.inputs = [(tuple(each.shape), each.dtype, each.device) for each in inputs]
        ctx.set_materialize_grads(False)
        made = make()
        ctx.mark_non_differentiable(*(each for each, wanted in zip(made, differentiable, strict=True) if not wanted))
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return None, None, None, *(torch.empty(shape, dtype=kind, device=device) for shape, kind, device in ctx.inputs)
