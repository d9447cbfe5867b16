"""Ends a loop after a few rounds where its count is a symbol. The symbol keeps its true value for all other code."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import SymInt, Tensor

from oomcheck.meta.layouts import Layout
from oomcheck.meta.recorder import made_in
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import Storage, is_meta, new_tensor, storage_of
from oomcheck.meta.symbolic.algebra import GUESS
from oomcheck.meta.symbolic.sizes import Size, ceil_div, hint, node_of, simplest
from oomcheck.trace.symbols import BATCH
from oomcheck.tracing.comparisons import Comparison, Operand, Relation
from oomcheck.tracing.long_loops.state import LongLoops

JOINS = ("cat", "stack")
_LONG = 64
"""A loop of fewer rounds is quick enough to trace whole."""
_FIRST = 3
"""Rounds that keep their numbers, since a loop may well treat them apart."""
_ROUNDS_APART = 8
"""Loops with different counts run different numbers of rounds, by which their events are told apart afterwards."""


class ShortLoop:
    """One run of a loop that is ended early."""

    def __init__(self, tracing: Tracing, count: Size, rounds: int) -> None:
        self._tracing, self._count, self.rounds = tracing, count, rounds
        self._begun = self._position = 0
        self._compared: list[dict[Comparison, dict[int, Any]]] = [{}]

    @classmethod
    def of(cls, tracing: Tracing, line: str, count: Size) -> "ShortLoop | None":
        """The shortened run of a loop, or None if it is to run whole.

        A loop without gradients is shortened only if it has also trained.
        """
        loops = tracing.part(LongLoops)
        if not (loops.rounds and tracing.started and type(count := simplest(count)) is SymInt) or tracing.is_steered:
            return None
        node = node_of(count)
        # The rounds of a loop over the batch differ, as its samples do.
        if any(name.partition("@")[0] == BATCH or name.startswith(GUESS) for name in node.symbols):
            return None
        rounds = loops.rounds_run.get(node, loops.rounds + _ROUNDS_APART * len(loops.rounds_run))
        if hint(count) < max(_LONG, 2 * rounds) or not (torch.is_grad_enabled() or line in loops.lines):
            return None
        bool(count > rounds + 1)  # a guard
        loops.rounds_run[node], loops.lines[line] = rounds, None
        return cls(tracing, count, rounds)

    def items_of(self, whole: range) -> Sequence[int]:
        """The items of a range that the few rounds get: the first ones, or a spread over its whole length."""
        if not self._tracing.part(LongLoops).spread:
            return whole[: self.rounds]
        later = self.rounds - _FIRST
        return [*whole[:_FIRST], *(whole[(len(whole) - 1) * place // later] for place in range(1, later + 1))]

    def turn(self) -> None:
        """Begins a round. The middle one stands for those that are skipped, and the last checks the comparisons."""
        events, self._begun = self._tracing.recorder.events, self._begun + 1
        if self._begun == self.rounds // 2:
            skipped = self._count - self.rounds
            made = made_in(events[self._position :])
            self._tracing.part(LongLoops).stand_for |= {allocation.actual: skipped for allocation in made}
        elif self._begun == self.rounds and self._would_turn():
            self._tracing.part(LongLoops).irregular = True
        self._position, self._compared = len(events), [*self._compared[-2:], {}]

    def compare(self, operand: Operand, value: Any) -> None:
        if isinstance(value, int | float | SymInt):
            self._compared[-1].setdefault(operand.comparison, {})[operand.number] = hint(value)

    def forget_comparison(self) -> None:
        """Drops the latest comparison, which is the loop's own test."""
        if self._compared[-1]:
            self._compared[-1].popitem()

    def _would_turn(self) -> bool:
        """Whether a comparison of something that counts the rounds could have another outcome in a later one."""
        before, latest = self._compared[-2:]
        for comparison, sides in latest.items():
            if (earlier := before.get(comparison, sides)) == sides:
                continue
            if comparison.relation is not Relation.BOUND or len(sides) < 2 or earlier.keys() != sides.keys():
                return True
            for left, right in pairwise(sorted(sides)):
                gap, old = sides[left] - sides[right], earlier[left] - earlier[right]
                if gap != old and gap * (gap - old) <= 0:
                    return True
        return False


def count_of_range(arguments: tuple[Any, ...]) -> Size:
    """The length of `range(*arguments)` if only its end is a symbol, and otherwise 0."""
    start, stop, step = (0, *arguments, 1) if len(arguments) == 1 else (*arguments, 1, 1)[:3]
    plain = type(start) is int and type(step) is int and step > 0
    return ceil_div(stop - start, step) if plain and type(stop) is SymInt else 0


def slack_of(comparison: Comparison, sides: dict[int, Any], stays_on: bool) -> Size | None:
    """For a test such as `step < frames`: a number that is above 0 for as long as the loop goes on."""
    by_type = {type(side): side for side in sides.values()}
    if comparison.relation is not Relation.BOUND or len(comparison.operands) != 2 or by_type.keys() != {int, SymInt}:
        return None
    return by_type[SymInt] - by_type[int] + (comparison.holds_if_equal == stays_on)


def joined_whole(tracing: Tracing, name: str, tensors: list[Tensor], dim: int = 0) -> Tensor | None:
    """`cat` or `stack` as if the list also held the items of the skipped rounds. None if it has none of a short loop's.

    This runs below autograd, whose formulas take from the gradient only the parts of the items that are there.
    """
    allocations = [storage_of(tensor).allocation if is_meta(tensor) else None for tensor in tensors]
    loops = tracing.part(LongLoops)
    skipped = [loops.stand_for.get(allocation and allocation.actual) for allocation in allocations]
    if len(tensors) < loops.rounds - 2 or all(count is None for count in skipped):
        return None
    parts = [tensor.unsqueeze(dim) for tensor in tensors] if name == "stack" else list(tensors)
    fillers = [_filler(part, dim, count) for part, count in zip(parts, skipped, strict=True) if count is not None]
    stand_for, loops.stand_for = loops.stand_for, {}  # or this `cat` would come back here
    try:
        result = torch.cat([*parts, *fillers], dim)
    finally:
        loops.stand_for = stand_for
    if allocation := storage_of(result).allocation:
        allocation.operator = name
    return result


def _filler(item: Tensor, dim: int, times: Size) -> Tensor:
    """A tensor with the shape of `times` items side by side along `dim`, which takes no memory."""
    layout, shape = Layout.of(item), list(item.shape)
    shape[dim] = shape[dim] * times
    with torch._C._DisableTorchDispatch():
        return new_tensor(layout._replace(shape=tuple(shape)), Storage(None, None, storage_of(item).device), False)
