"""A piece of a step, and the template that a traced one leaves for those that run hollow."""

import functools
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from oomcheck.meta.recorder import Events, RecordedAllocation, made_in
from oomcheck.meta.state import Tracing
from oomcheck.meta.symbolic.algebra import Expr
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.run.hollow import symbols
from oomcheck.run.hollow.calls import Arguments, Blank, TracedCall
from oomcheck.run.hollow.symbols import Values
from oomcheck.trace.symbols import Shape


class Backward(NamedTuple):
    key: Hashable
    gradients: list[tuple["weakref.ref[Tensor]", Blank]]
    """The gradients that the backward pass made for weights that had none."""


Point = TracedCall | Backward | tuple[Hashable, ...]
"""What happens in a piece, in order. A tuple holds the kinds of the script's own allocations since the last point."""


def kind_of(allocation: RecordedAllocation) -> Hashable:
    return allocation.site.line, allocation.operator, allocation.request.dtype


def count_tensors(allocations: Iterable[RecordedAllocation]) -> int:
    """How many of the allocations take more than the smallest block, as a logged number does not."""
    return sum(hint(each.request.size) > 512 for each in allocations)


@dataclass(eq=False)
class Template:
    number: tuple[int, int]
    """The number of its step, and of its piece in that step."""
    points: list[Point]
    events: Events
    own: list[RecordedAllocation]
    """The script's own allocations among those."""
    replaced: dict[RecordedAllocation, RecordedAllocation]
    """Each tensor that a model keeps until its next call, by the one whose place it took."""
    symbols: frozenset[str]
    guards: list[tuple[Expr, bool]]
    short_loops: dict[Expr, int]
    given: list[RecordedAllocation | None]
    is_valid: bool = True
    _holds: dict[Hashable, bool] = field(default_factory=dict)

    def values_for(self, tracing: Tracing, batch: Shape) -> Values | None:
        """The values of its symbols that stand for dims of the batch. None if this batch lacks such a dim."""
        dims = {name: dim for name in self.symbols if (dim := symbols.dim_named(name))}
        if not batch.keys() >= set(dims.values()):
            return None
        return Values(tracing.algebra, {name: batch[dim] for name, dim in dims.items()})

    def holds_at(self, values: Values) -> bool:
        """Whether its guards hold at these values.

        Guards on a symbol that only a later call gives a value are left until then.
        """
        key = tuple(values.items())
        if key not in self._holds:
            unset = self.symbols - values.keys()
            self._holds[key] = all(
                bool(values.evaluate(condition)) == truth
                for condition, truth in self.guards
                if condition.symbols.isdisjoint(unset)
            )
        return self._holds[key]

    @functools.cached_property
    def inner_tensors(self) -> int:
        return count_tensors(each for each in made_in(self.events) if each.is_inner)

    def inner_bytes(self, values: Values) -> int:
        return sum(values.of(each.request.size) for each in made_in(self.events) if each.is_inner)


class Match(NamedTuple):
    template: Template
    values: Values


@dataclass(eq=False)
class Piece:
    start: int
    """Its first event among those of the step."""
    batch: Shape
    left: int
    """How many tensors that earlier calls made inside themselves were alive when it began."""
    is_hollow: bool
    matches: list[Match]
    """The templates that it has followed so far."""
    end: int = 0
    seen: list[Any] = field(default_factory=list)
    """For each point, what a template must have there."""
    own: list[RecordedAllocation] = field(default_factory=list)
    match: Match | None = None
    """For a hollow piece, the template that it stands for. None if it turned out to be unlike them all."""
    symbols: set[str] = field(default_factory=set)
    guards: list[tuple[Expr, bool]] = field(default_factory=list)
    short_loops: dict[Expr, int] = field(default_factory=dict)
    """The true count of each loop over time that was ended early, with the rounds that it ran."""
    reads_counts: bool = False
    starts_as_a_template: bool = False
    has_traced_call: bool = False
    is_template: bool = False
    given: list[RecordedAllocation | None] = field(default_factory=list)
    """The arguments of its calls, which a real graph may hold for longer than a hollow one does."""

    @property
    def traced(self) -> "Template | Piece":
        """The template or piece whose symbols and guards count for this piece."""
        return self.match.template if self.match else self

    @property
    def signature(self) -> Hashable:
        """What happened in it, but for the sizes."""
        return self.left, *(each.key if type(each) is Arguments else each for each in self.seen)
