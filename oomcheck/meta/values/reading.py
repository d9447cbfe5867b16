"""What the model is told when it reads a value out of a tensor.

A known value is computed at the traced shape and at shapes around it. If it is the same at all of them, or the same
linear function of the dims, the trace holds across that range; otherwise the symbols behind it are pinned.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import SymInt, Tensor

from oomcheck.guesses import MEASURE_IT, stated, upper_bound
from oomcheck.meta.call_sites import current_line
from oomcheck.meta.layouts import Layout, dense_strides
from oomcheck.meta.state import current
from oomcheck.meta.storage import Device, Storage, new_tensor, storage_of
from oomcheck.meta.symbolic.sizes import Size, hint, node_of, smaller
from oomcheck.meta.values.arrays import made_up_array
from oomcheck.meta.values.choices import MOST_OUTCOMES, bound_key, decide, pick
from oomcheck.meta.values.history import at_any_step
from oomcheck.meta.values.marking import marked_for_user, wants_marks
from oomcheck.meta.values.numbers import DrawnFloat, UnknownFloat, as_drawn, guessed_integer
from oomcheck.meta.values.recipes import KnownTensor, Origin, Recipe, Scenario, UnknownValue, known_tensor, really
from oomcheck.trace.labels import Phase
from oomcheck.trace.symbols import Suffix, dim_of, suffix_of

Reader = Callable[[Tensor], Any]
USUAL_FLOAT = 1.0
"""What a float that cannot be known, such as a loss, is read as."""
_SHORTER, _LONGER = (1 / 64, 1 / 8, 1 / 2), (4, 1.5)
_DRAWS = (1.0, 0.0, *(step / MOST_OUTCOMES for step in range(1, MOST_OUTCOMES)))
_OTHER_FILLS = (0, 2, None)


def _where(line: str) -> str:
    return f"at {line}" if line else "inside PyTorch"


def _scenario(changes: dict[str, int] | None = None) -> Scenario:
    """The traced shape with some symbols changed, and the totals kept in step with them."""
    example = current().shape
    shape = {**example, **(changes or {})}
    for name in example.keys() - changes.keys() if changes else ():
        if suffix_of(name) is Suffix.TOTAL:
            dim = dim_of(name)
            missing = example["batch"] * example[dim] - example[name]
            shape[name] = shape["batch"] * shape[dim] - min(missing, (shape["batch"] - 1) * (shape[dim] - 1))
    return Scenario(tuple(shape.items()))


def _read_at(source: KnownTensor, reader: Reader, scenario: Scenario) -> Any:
    with really():
        try:
            values = source.really_at(scenario)
        except UnknownValue:
            return None
        return reader(values)


def _neighbours(name: str) -> Iterator[list[int]]:
    """Other values of a symbol: for each direction, from the farthest to the nearest."""
    shape = current().shape
    value = shape[name]
    if name == "batch":
        yield from ([other] for other in (2, value + 1, 2 * value + 1) if other != value)
    elif suffix_of(name) is Suffix.TOTAL:
        dim = dim_of(name)
        least, most = shape[dim] + shape["batch"] - 1, shape["batch"] * shape[dim] - 1
        yield from ([other] for other in (least, most) if shape[Suffix.PADDED.of(dim)] and least <= other != value)
    elif suffix_of(name) is not Suffix.PADDED:
        yield [other for share in _SHORTER if (other := max(2, int(value * share))) < value]
        yield [int(value * share) + 1 for share in _LONGER]


def _candidates(names: list[str]) -> Iterator[tuple[str, ...]]:
    """The products of up to three symbols that a value may be linear in, the shortest first."""
    sizes = [name for name in names if suffix_of(name) is not Suffix.PADDED]
    for count in range(min(len(sizes), 3) + 1):
        yield from itertools.combinations(sizes, count)


def _fit(value: int, readings: list[tuple[Scenario, Any]], names: list[str]) -> tuple[Fraction, tuple[str, ...]] | None:
    """The slope and the product of symbols with which `value` changes, if it is linear in one."""
    example = current().shape
    for product in _candidates(names):
        here = math.prod(example[name] for name in product)
        moves = [
            (math.prod(dict(scenario.shape)[name] for name in product) - here, seen) for scenario, seen in readings
        ]
        if any(not isinstance(seen, int) for _, seen in moves):
            return None
        slope = next((Fraction(seen - value, move) for move, seen in moves if move), Fraction(0))
        if slope.denominator == 1 and all(seen - value == slope * move for move, seen in moves):
            return slope, product
    return None


def _generalise(source: KnownTensor, reader: Reader, value: Any, only_linear: bool) -> Any:
    """A reading as it holds around the traced shape, symbolic if it is linear, with guards for that range."""
    tracing = current()
    symbols = {
        name: tracing.algebra.symbol(name, tracing.shape[name]) for name in source.symbols & tracing.shape.keys()
    }
    if not (names := sorted(symbols)) and not only_linear:
        return value
    for name in names:
        if suffix_of(name) is Suffix.PADDED or tracing.algebra.is_pinned(symbols[name]):
            symbols.pop(name).int_()
    directions = [(name, others) for name in names if name in symbols for others in _neighbours(name) if others]

    def read_with(name: str, other: int) -> tuple[Scenario, Any]:
        scenario = _scenario({name: other})
        return scenario, _read_at(source, reader, scenario)

    def confine(name: str, other: int) -> None:
        if name == "batch":
            bool(symbols[name].value >= 2)
        elif suffix_of(name) is not Suffix.TOTAL:
            bool(symbols[name].value >= other if other < tracing.shape[name] else symbols[name].value <= other)

    if type(value) is int and (
        line := _fit(value, [read_with(name, others[0]) for name, others in directions], list(symbols))
    ):
        for name, others in directions:
            confine(name, others[0])
        slope, product = line
        change = math.prod(symbols[name].value for name in product) - math.prod(tracing.shape[name] for name in product)
        return value + int(slope) * change
    if only_linear:
        return None
    for name, others in directions:
        same = next((other for other in others if read_with(name, other)[1] == value), None)
        if same is not None:
            confine(name, same)
        elif name == "batch" or suffix_of(name) is Suffix.TOTAL:
            symbols[name].int_()
        else:
            here = tracing.shape[name]
            bool(symbols[name].value >= here if others[0] < here else symbols[name].value <= here)
    return value


class Reading(NamedTuple):
    """A value that a script's model has read."""

    source: KnownTensor
    reader: Reader
    value: Any

    @property
    def is_data(self) -> bool:
        return Origin.DATA in self.source.recipe.origin

    @property
    def is_count(self) -> bool:
        """Whether a size may follow this value in a way that no symbol tells."""
        return self.is_data and type(self.value) not in (bool, SymInt)

    def holds_at(self, scenario: Scenario) -> bool:
        value = node_of(self.value).evaluate(dict(scenario.shape)) if type(self.value) is SymInt else self.value
        return bool(_plain(_read_at(self.source, self.reader, scenario)) == _plain(value))


def _made_up(value: Any) -> Any:
    """What a script's loop gets for an unknown number.

    The user's own code gets a marked one, which notices a branch.
    """
    current().unknowns.guess_count += 1
    if not wants_marks():
        return value
    kinds: dict[type, Callable[[Any], Any]] = {bool: decide, float: UnknownFloat, int: guessed_integer}
    return kinds[type(value)](value) if type(value) in kinds else value


def _drawn(value: Any) -> Any:
    """What a script's loop gets for a number that it has drawn.

    A test of it is a branch, but a size from it is real.
    """
    unknowns = current().unknowns
    unknowns.guess_count, unknowns.draw_count = unknowns.guess_count + 1, unknowns.draw_count + 1
    if not wants_marks():
        return value
    return decide(value) if type(value) is bool else as_drawn(value)


def _plain(value: Any) -> Any:
    """A reading that `==` can compare."""
    if not isinstance(value, Tensor):
        return value
    with really():
        return torch._C.TensorBase.tolist(value)


def _at_one_draw(source: KnownTensor, reader: Reader) -> tuple[KnownTensor, list[Any]]:
    """The tensor with its random numbers settled for this pass, and the readings that they can give."""
    outcomes: dict[float, Any] = {}
    for draw in _DRAWS:
        value = _plain(_read_at(source, reader, _scenario()._replace(draw=draw)))
        if value is not None and value not in outcomes.values():
            outcomes[draw] = value
    draws = list(outcomes)[: 2 if len(outcomes) > MOST_OUTCOMES else None]
    chosen, recipe = pick(draws) if len(draws) > 1 else 1.0, source.recipe
    settled = Recipe(lambda scenario: recipe.storage(scenario._replace(draw=chosen)), recipe.symbols, recipe.origin)
    return source._replace(recipe=settled), list(outcomes.values())


def _is_upper_bound(source: KnownTensor, reader: Reader, value: Any) -> bool:
    """Whether inputs of all ones give a reading as high as others do, as for a count of the unpadded tokens."""
    here = np.asarray(_plain(value))
    others = (_plain(_read_at(source, reader, _scenario()._replace(fill=fill))) for fill in _OTHER_FILLS)
    return bool(here.any()) and all(
        other is None or (np.shape(other) == here.shape and (np.asarray(other) <= here).all()) for other in others
    )


def _guessed_instead(source: KnownTensor, reader: Reader, value: Any) -> Any:
    """What stands for a reading that real inputs could make higher."""
    if type(value) is int:
        return guessed_integer(value)
    if type(value) is float:
        return UnknownFloat(value)
    fill = int(guessed_integer(1))
    other = _read_at(source, reader, _scenario()._replace(fill=fill))
    return value if other is None else other


def known(tensor: Tensor, reader: Reader, *, pin: bool = False, only_linear: bool = False) -> Any:
    """What `reader` makes of the tensor's values, or None if they cannot be known. An int may come back symbolic.

    With `only_linear`, an int that is no linear function of the symbols gives None in place of pinning them.
    """
    source = known_tensor(tensor)
    return source and read(source, reader, pin=pin, only_linear=only_linear)


def read(source: KnownTensor, reader: Reader, *, pin: bool = False, only_linear: bool = False) -> Any:
    """As `known`, for a tensor that may be gone."""
    current().unknowns.values_read += 1
    if (value := _read_at(source, reader, _scenario())) is None:
        return None
    tracing, origin = current(), source.recipe.origin
    if Origin.DRAWN in origin:
        return _drawn(value) if origin is Origin.DRAWN and tracing.is_steered else None
    if tracing.unknowns.readings is not None:
        if origin & (Origin.DATA | Origin.ORDINARY) == Origin.DATA and type(value) is int and not pin:
            value = tracing.unknowns.lengths_given.get(value, value)  # as `lengths.max()` is; a hollow call checks it
        tracing.unknowns.readings.append(Reading(source, reader, value))
    if Origin.ORDINARY in origin:
        return _made_up(value)
    if Origin.DATA in origin:
        return value
    if Origin.RANDOM in origin and tracing.started:
        source, outcomes = _at_one_draw(source, reader)
        value = _read_at(source, reader, _scenario())
        if type(value) is float and len(outcomes) > 1:
            return DrawnFloat.between(_generalise(source, reader, value, False), min(outcomes), max(outcomes))
    if Origin.HISTORY in origin and not only_linear and type(value) in (bool, int, float):
        return at_any_step(value)
    if Origin.STAND_IN in origin:
        is_open = tracing.started and not tracing.unknowns.literal_counts and not only_linear
        if is_open and type(value) is bool:
            return decide(value)
        if is_open and not _is_upper_bound(source, reader, value):
            value = _guessed_instead(source, reader, value)
            if not pin:
                return value
        line = _where(current_line())
        tracing.guess(stated(f"The code {line} reads values of integer inputs, which are taken to be all ones."))
    if Origin.ROUTING in origin and not tracing.unknowns.least_sizes:
        tracing.guess(_WORST_ROUTING)
    if not pin:
        return _generalise(source, reader, value, only_linear)
    for name in source.symbols & tracing.shape.keys():
        tracing.algebra.symbol(name, tracing.shape[name]).int_()
    return value


_WORST_ROUTING = upper_bound(
    "A choice among a few scores depends on values. In a mixture of experts, the worst legal routing is assumed: "
    "every expert gets a token, and the rest go to as few experts as possible.",
    "Limit the tokens that one expert may take.",
)


def _guess(dtype: torch.dtype, usual_integer: int = 1) -> Any:
    """What stands for one number of this dtype that cannot be known."""
    if dtype == torch.bool:
        return decide(False)
    tracing = current()
    if tracing.is_steered and not (
        tracing.recorder.phase is Phase.LOSS and torch.is_grad_enabled() and dtype == torch.int64
    ):
        return _made_up(USUAL_FLOAT if dtype.is_floating_point or dtype.is_complex else usual_integer)
    if not dtype.is_floating_point and not dtype.is_complex:
        return guessed_integer(1)
    if line := current_line():  # PyTorch's optimizers read floats only to compute with them
        tracing.guess(
            stated(f"The code at {line} reads a number that cannot be known without running; it is taken as 1.")
        )
    return UnknownFloat(USUAL_FLOAT) if line and tracing.started else USUAL_FLOAT


def item(tensor: Tensor) -> Any:
    """`Tensor.item` for a meta tensor: the known value, or else a guess."""
    value = known(tensor, Tensor.item)
    if value is None or Origin.ROUTING in getattr(storage_of(tensor).value, "origin", Origin.CONSTANT):
        current().unknowns.numbers_read += 1
    if value is not None:
        return value
    classes = _classes(tensor)
    return _guess(tensor.dtype, (1 + hint(tensor.storage_offset())) % classes if classes else 1)


def _classes(tensor: Tensor) -> int:
    return storage_of(tensor).classes if current().is_steered else 0


def as_list(tensor: Tensor) -> Any:
    if tensor.dim() == 0:
        return item(tensor)
    if tensor.numel() > 256 and (values := known(tensor, torch._C.TensorBase.tolist, pin=True)) is not None:
        return values
    return [as_list(row) for row in tensor.detach().unbind()]


def as_real(tensor: Tensor) -> Tensor:
    """A CPU tensor with the same values, for NumPy or for writing into one."""
    values = known(tensor, Tensor.clone, pin=True)
    if values is not None:
        return values
    current().unknowns.guess_count += 1
    return made_up_array([int(size) for size in tensor.shape], tensor.dtype, _guess(tensor.dtype), _classes(tensor))


def as_array(tensor: Tensor) -> np.ndarray:
    """`Tensor.numpy` for a meta tensor. Made-up values are marked as unknown for the user's own loop."""
    guesses = current().unknowns.guess_count
    array = as_real(tensor.detach().as_subclass(Tensor)).numpy()
    return array if current().unknowns.guess_count == guesses else marked_for_user(array)


def count(tensor: Tensor, reader: Reader | None, most: Size, what: str) -> tuple[Size, bool]:
    """A size that depends on values: the true one where no input decides it, and otherwise its upper bound.

    The second result says whether it is the true one.
    """
    tracing, source = current(), known_tensor(tensor)
    varies = Origin.STAND_IN | Origin.RANDOM | Origin.DRAWN | Origin.ORDINARY
    if reader and source is not None and (tracing.unknowns.literal_counts or not source.recipe.origin & varies):
        value = known(tensor, reader)
        if value is not None:
            return value, True
    if (bound := tracing.unknowns.bound_at(current_line())) is not None:
        tracing.guess(
            stated(f"The size of what {what} returns at {current_line()} is taken at its bound, {hint(bound):,}.")
        )
        return smaller(most, bound), False
    if tracing.unknowns.least_sizes:
        return smaller(most, 2), False  # a size of 0 or 1 would take other paths through the job
    line = current_line()
    where = f" at {line}" if line else ""
    said = f"The size of what {what} returns{where} depends on values, so its upper bound is assumed."
    remedy = f"Give the most that it can be as {bound_key(line)}." if line else MEASURE_IT
    tracing.guess(upper_bound(said, remedy, line=line, key="bounds" if line else ""))
    return most, False


def on_cpu(shape: Sequence[Size], dtype: torch.dtype, like: Tensor | None = None) -> Tensor:
    """A CPU tensor that is not really made. Its dimensions lie in the same order as those of `like`."""
    order = (
        None
        if like is None or like.is_contiguous()
        else sorted(range(len(shape)), key=lambda dim: (like.stride(dim), -dim))
    )
    with torch._C._DisableTorchDispatch():
        layout = Layout(tuple(shape), dense_strides(shape, order), 0, dtype)
        return new_tensor(layout, Storage(None, None, Device.CPU).take_host_memory(layout), False)
