"""Makes the sizes that vary symbolic where tensors enter a model, and finds the symbols' values in a later call.

The script itself gets plain batches. A size takes the name of the batch's dim that it equals or nearly equals, as
the length of `tokens[:, :-1]` does. Any other size that has been seen to vary gets a symbol of its own, and so does an
argument that is a number.
"""

import math
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import SymFloat, SymInt, Tensor

from oomcheck.meta.layouts import Layout, dense_strides
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import Device, Storage, is_meta, is_static, local_part, new_tensor, storage_of
from oomcheck.meta.symbolic.algebra import Algebra, Atom, Expr
from oomcheck.meta.symbolic.sizes import Size, hint, node_of
from oomcheck.meta.symbolic.sym_nodes import Real
from oomcheck.meta.values.recipes import known_tensor, symbols_in
from oomcheck.trace.format import SCALAR
from oomcheck.trace.labels import Category
from oomcheck.trace.symbols import BATCH, Shape
from oomcheck.tracing.compiler.state import compilation
from oomcheck.tracing.variables.model_state import ModelState

OWN = "size"
"""Starts the name of a symbol that is none of the batch's dims."""
_NEAR = 2
"""A shift of the labels, or a token at each end."""
_FIRST_CODE = 2**30
"""The floats are numbered from here on, where no size shares their symbols."""
_set_layout: Any = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]


class Form(NamedTuple):
    """All of a tensor but its sizes and values."""

    kind: type
    dtype: torch.dtype
    device: Hashable
    requires_grad: bool
    order: tuple[int, ...] | None
    """Its dimensions from the fastest to the slowest, or None if it has gaps."""
    rank: int
    has_values: bool
    held: tuple[int, ...]
    """For a sparse or a sharded tensor, the shape of what it really holds."""


def form_of(tensor: Tensor) -> Form:
    shape, strides = [hint(size) for size in tensor.shape], [hint(stride) for stride in tensor.stride()]
    order = tuple(reversed(range(len(shape))))
    if not _has_order(shape, strides, order):
        order = tuple(sorted(order, key=strides.__getitem__))
    buffer = storage_of(tensor) if type(tensor) is Tensor and is_meta(tensor) else None
    return Form(
        type(tensor),
        tensor.dtype,
        buffer and (buffer.device, buffer.card),
        tensor.requires_grad,
        order if _has_order(shape, strides, order) else None,
        len(shape),
        buffer is not None and buffer.value is not None,
        () if type(tensor) is Tensor else tuple(map(hint, local_part(tensor).shape)),
    )


def _has_order(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense_strides(shape, order), strict=True))


def numbers_of(tensor: Tensor, form: Form) -> tuple[Size, ...]:
    """A tensor's sizes, and its strides too if they do not follow from those."""
    return tuple(tensor.shape) if form.order is not None else (*tensor.shape, *tensor.stride())


class Values(dict[str, int]):
    """The values of some symbols. Any other keeps the one that it was traced with."""

    def __init__(self, algebra: Algebra, given: Mapping[str, int]) -> None:
        super().__init__(given)
        self._algebra = algebra
        self._atoms: dict[Atom, int] = {}

    def __setitem__(self, name: str, value: int) -> None:
        super().__setitem__(name, value)
        self._atoms.clear()

    def __missing__(self, name: str) -> int:
        return int(self._algebra.symbol(name, 0).hint)

    def of(self, size: Size) -> int:
        return self.evaluate(node_of(size)) if type(size) is SymInt else int(size)

    def evaluate(self, expression: Expr) -> int:
        return sum(factor * math.prod(map(self._atom, atoms)) for atoms, factor in expression.terms.items())

    def _atom(self, atom: Atom) -> int:
        """An atom's value.

        It is cached, since a rule's choices nest, and each would be worked out anew for every use.
        """
        if atom not in self._atoms:
            self._atoms[atom] = (
                int(SCALAR[atom.name](*map(self.evaluate, atom.operands))) if atom.operands else self[atom.name]
            )
        return self._atoms[atom]

    def layout(self, layout: Layout) -> Layout:
        shape, strides = tuple(map(self.of, layout.shape)), tuple(map(self.of, layout.strides))
        return Layout(shape, strides, self.of(layout.offset), layout.dtype)


def dim_named(symbol: str) -> str | None:
    """The dim of the batch that a symbol stands for, or None for one of a model's own."""
    dim = symbol.partition("@")[0]
    return None if dim == OWN else dim


def pin_floats(algebra: Algebra, names: Iterable[str]) -> None:
    """Pins the symbols among these that stand for floats.

    A value that follows from a float cannot be worked out at another one.
    """
    for name in names:
        if name.startswith(f"{OWN}@") and (symbol := algebra.symbol(name, 0)).hint >= _FIRST_CODE:
            algebra.pin(symbol)


def lengths_among(pattern: Sequence[Size]) -> dict[int, Size]:
    """The symbolic sizes that do not follow the batch size, by their values."""
    symbolic = (size for size in pattern if type(size) is SymInt)
    return {hint(size): size for size in symbolic if BATCH not in map(dim_named, node_of(size).symbols)}


def bind(pattern: Sequence[Size], numbers: Sequence[int], values: Values, symbols: frozenset[str]) -> bool:
    """Whether a traced call's sizes give these numbers. Symbols of its own that `values` lacks are added to it."""
    for size, number in zip(pattern, numbers, strict=True):
        if type(size) is SymInt:
            for name in node_of(size).symbols & symbols - values.keys():
                values[name] = number
        if values.of(size) != number:
            return False
    return True


class Door:
    """Where tensors enter the models of one pass."""

    def __init__(self, tracing: Tracing) -> None:
        self._tracing = tracing
        self._first: dict[Hashable, Sequence[int]] = {}
        self._varying: dict[Hashable, set[int]] = {}
        self._symbolic: list[weakref.ref[Tensor]] = []
        self._codes: dict[float, int] = {}
        self.used = False
        """Whether any tensor has been given a symbol."""

    def note(self, kind: Hashable, numbers: Sequence[int]) -> set[int]:
        """The places among the numbers of this kind of call that have varied so far."""
        first, varying = self._first.setdefault(kind, numbers), self._varying.setdefault(kind, set())
        varying.update(at for at, (old, new) in enumerate(zip(first, numbers, strict=True)) if old != new)
        return varying

    def varying_numbers(self, kind: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
        """The arguments that have had another value, as a count of tokens or a momentum has, by their place or name."""
        named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        floats = () if compilation().graphs else (float, np.float64)  # Dynamo takes no symbolic one of ours
        numbers = {place: value for place, value in named if _is_integer(value) or type(value) in floats}
        codes = list(map(self.code_of, numbers.values()))
        varying = self.note((kind, *numbers), codes)
        return {place: value for at, (place, value) in enumerate(numbers.items()) if at in varying and codes[at] > 1}

    def code_of(self, number: Any) -> int:
        """The value of a number's symbol. That of a float only tells it from other floats."""
        is_float = isinstance(number, float)
        return self._codes.setdefault(number, _FIRST_CODE + len(self._codes)) if is_float else int(number)

    def enter_number(self, number: Any, batch: Shape) -> tuple[Any, Size]:
        """What the model is given for a number, and its symbol.

        A float pins the symbol unless it is only an operator's scalar.
        """
        code = self.code_of(number)
        symbol = self._symbol(next((dim for dim, size in batch.items() if size == code and dim != BATCH), OWN), code)
        if isinstance(number, float):
            return Real(self._tracing.algebra, float(number), (node_of(symbol),)).value, symbol
        return symbol, symbol

    def enter(self, tensors: Sequence[Tensor], batch: Shape, varying: set[int], *, replaces: bool) -> list[Tensor]:
        """The tensors with symbolic sizes. Those on the card keep their identity, and `replaces` allows new ones."""
        entered, start = [], 0
        for tensor in tensors:
            form = form_of(tensor)
            numbers = [hint(number) for number in numbers_of(tensor, form)]
            own = {at - start for at in varying}
            if _can_change(tensor) and (replaces or is_meta(tensor)):
                sizes = list(self._sizes(numbers, form.rank, batch, own))
                if any(type(size) is SymInt for size in sizes) or not is_meta(tensor):
                    tensor = self._with_sizes(tensor, form, sizes)
            entered.append(tensor)
            start += len(numbers)
        return entered

    def _sizes(self, numbers: Sequence[int], rank: int, batch: Shape, varying: set[int]) -> Iterator[Size]:
        # Another size may equal the batch's by chance, so only the first such axis is taken for it.
        batch_axis = next((at for at, size in enumerate(numbers[: min(rank, 2)]) if size == batch.get(BATCH)), None)
        lengths = [(dim, value) for dim, value in batch.items() if dim != BATCH]
        for at, number in enumerate(numbers):
            dim, value = min(lengths, key=lambda length: abs(length[1] - number), default=("", -1))
            if number < 2:  # it broadcasts
                yield number
            elif at == batch_axis:
                yield self._symbol(BATCH, number)
            elif value >= 2 and abs(value - number) <= _NEAR:
                yield self._symbol(dim, value) + (number - value)
            else:
                yield self._symbol(OWN, number) if at in varying else number

    def _symbol(self, dim: str, value: int) -> Size:
        """The symbol of a dim at this value. Each value has its own, since one pass meets many shapes."""
        name, algebra = f"{dim}@{value}", self._tracing.algebra
        self._tracing.shape[name], self.used = value, True
        symbol = algebra.symbol(name, value)
        algebra.guards[symbol.ge(algebra.number(2)).condition] = True
        return symbol.value

    def _with_sizes(self, tensor: Tensor, form: Form, sizes: Sequence[Size]) -> Tensor:
        shape = tuple(sizes[: form.rank])
        strides = tuple(sizes[form.rank :]) if form.order is None else dense_strides(shape, form.order)
        if is_meta(tensor):
            self.relay(tensor, Layout(shape, strides, hint(tensor.storage_offset()), tensor.dtype))
            return tensor
        known, buffer = known_tensor(tensor), Storage(None, None, Device.CPU)
        buffer.value = known and known.recipe
        with torch._C._DisableTorchDispatch():
            return new_tensor(Layout(shape, dense_strides(shape, form.order), 0, tensor.dtype), buffer, False)

    def relay(self, tensor: Tensor, layout: Layout) -> None:
        """Gives a tensor the same layout in other terms, until `close`."""
        _relay(tensor, layout)
        self._symbolic.append(weakref.ref(tensor))

    def close(self) -> None:
        """Makes the sizes of the step's inputs plain numbers again."""
        for tensor in (reference() for reference in self._symbolic):
            if tensor is not None:
                make_plain(tensor)
        self._symbolic.clear()


def _is_integer(value: Any) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def drop_from(state: ModelState) -> None:
    """Makes the symbolic sizes and numbers that a model keeps plain.

    They must not follow the next step's batch, as they would if the two shared a symbol.
    """
    for tensor in state.other_tensors:
        make_plain(tensor)
    for holder in state.holders:
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if type(value) in (SymInt, SymFloat):
                holder[key] = hint(value)


def make_plain(tensor: Tensor) -> None:
    if type(tensor) is Tensor and is_meta(tensor) and not is_static(layout := Layout.of(tensor)):
        shape, strides = tuple(map(hint, layout.shape)), tuple(map(hint, layout.strides))
        _relay(tensor, Layout(shape, strides, hint(layout.offset), layout.dtype))


def _can_change(tensor: Tensor) -> bool:
    """Whether a tensor may be given symbolic sizes.

    Autograd remembers the sizes of a tensor that needs a gradient, and a model's own tensors are no input.
    """
    if type(tensor) is not Tensor or tensor.requires_grad or tensor.layout != torch.strided:
        return False
    allocation = storage_of(tensor).allocation if is_meta(tensor) else None
    return allocation is None or allocation.category is not Category.PARAMETERS


def alias(tensor: Tensor, layout: Layout) -> Tensor:
    """A tensor with the same memory and this layout, of which autograd knows nothing."""
    with torch._C._DisableTorchDispatch(), torch.inference_mode(tensor.is_inference()):
        return new_tensor(layout, storage_of(tensor), False)


def _relay(tensor: Tensor, layout: Layout) -> None:
    with torch._C.DisableTorchFunction():
        _set_layout(tensor, alias(tensor, layout))


def layout_with(tensor: Tensor, shape: Sequence[Size]) -> Layout | None:
    """The tensor's layout in terms of these sizes, which equal its own. None if it has those terms already."""
    own = Layout.of(tensor)
    if all(symbols_in(old) == symbols_in(new) for old, new in zip(own.shape, shape, strict=True)):
        return None
    order = form_of(tensor).order
    return own._replace(shape=tuple(shape), strides=own.strides if order is None else dense_strides(shape, order))
