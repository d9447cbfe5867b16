"""Decides which layers of a stack are traced, and which run hollow.

Once two layers in a row have done the same, those that are like them repeat it: the same allocations and frees under
their own names. If they train, the last two are traced again, and the one before the last shows the backward pass.
What only then turns out to differ contradicts the sharing, and the pass is run again without it.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import _C, Tensor, nn

from oomcheck.meta.backward import in_backward
from oomcheck.meta.state import Tracing
from oomcheck.tracing.compiler.state import Compilation
from oomcheck.tracing.dispatch.state import Dispatch
from oomcheck.tracing.layers.backward import RowBackward
from oomcheck.tracing.layers.calls import LayerCall
from oomcheck.tracing.layers.forward import Forward
from oomcheck.tracing.layers.patterns import Unlike, expect
from oomcheck.tracing.layers.stacks import Likeness, Stack, stacks_in
from oomcheck.tracing.long_loops.state import LongLoops
from oomcheck.tracing.modes import saves_through_hooks

_MOST_TRIES = 8
"""Watching a layer costs time, so a stack is left alone after so many in a row that brought nothing."""


@dataclass
class _Row:
    """Layers of one stack that were called one after the other, each with the output of the last, and did the same."""

    forward: Forward
    read: frozenset[str]
    """The labels that the traced ones have read."""
    key: Hashable
    is_confirmed: bool
    """Whether two layers have been seen to do this. The first may set up workspaces and caches that serve all."""
    backward: RowBackward | None = None
    """For hollow layers that still wait for the traced one after them."""
    next_position: Hashable = None
    next_tensors: Sequence[weakref.ref[Tensor]] = ()

    def goes_on_with(self, call: LayerCall, position: Hashable) -> bool:
        is_next = position == self.next_position and call.is_given([each() for each in self.next_tensors])
        return is_next and call.key(self.read) == self.key


class Layers:
    def __init__(self, tracing: Tracing, scripted: Counter[Any]) -> None:
        """`scripted` changes when a function runs that was meant for TorchScript."""
        self._tracing, self._scripted = tracing, scripted
        self.may_be_hollow = self.has_run_hollow = self.is_contradicted = False
        self.is_plain_backward = True
        """Whether the running backward pass gives every weight its gradient, and frees the graph."""
        self._places: dict[int, tuple[Stack, int]] = {}
        self._tries: Counter[Stack] = Counter()
        self._confirmed: set[tuple[Stack, Hashable]] = set()
        """The orders of operators that two layers in a row have had."""
        self._row: _Row | None = None
        self._is_watching = False

    def find_stacks(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        stacks = stacks_in(modules) if self.may_be_hollow else ()
        self._places = {id(each.layer(at)): (each, at) for each in stacks for at in range(len(each.names))}

    def call(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The result of calling any module of a model."""
        stack, place = self._places.get(id(module)) or (None, 0)
        if stack is None or stack.layer(place) is not module or not self._may_share(stack):
            return run(module, *args, **kwargs)
        row, self._row = self._row, None
        self._tries[stack] += 1
        call = None
        with contextlib.suppress(Unlike):
            call = LayerCall(self._tracing, stack, place, module, args, kwargs)
        if call is None:
            return run(module, *args, **kwargs)
        row = row if row and row.goes_on_with(call, self._position(stack, place)) else None
        if row and row.is_confirmed and (not row.forward.trains or _has_follower(call, row.read)):
            return self._repeat(call, row)
        return self._trace(call, row, lambda: run(module, *args, **kwargs))

    def _may_share(self, stack: Stack) -> bool:
        tracing = self._tracing
        return self._tries[stack] < _MOST_TRIES and not (
            self._is_watching
            or in_backward()
            or not tracing.started
            or tracing.decoding
            or tracing.part(Compilation).graphs
            or tracing.part(LongLoops).lines
            or _C._are_functorch_transforms_active()
            or saves_through_hooks()
        )

    def _position(self, stack: Stack, place: int) -> Hashable:
        """A key for a layer's place in a row.

        It holds the count of operators, so one between two layers ends the row.
        """
        return stack, place, self._tracing.part(Dispatch).operators

    def _expect_next(self, row: _Row, call: LayerCall, output: Tensor) -> None:
        self._row, row.next_position = row, self._position(call.stack, call.place + 1)
        row.next_tensors = [weakref.ref(each) for each in (output, *call.tensors[1:])]

    def _repeat(self, call: LayerCall, row: _Row) -> Any:
        self.has_run_hollow, self._tries[call.stack] = True, 0
        if row.forward.trains and row.backward is None:
            row.backward = RowBackward(self._tracing, self._guarded, call)
        result, output = row.forward.repeat(call, row.backward)
        self._expect_next(row, call, output)
        return result

    def _trace(self, call: LayerCall, row: _Row | None, run: Callable[[], Any]) -> Any:
        """Really runs a layer, and makes it the end of a row if another layer could repeat it."""
        forward, marks, node = Forward(self._tracing, call), self._marks(), call.hidden.grad_fn
        self._is_watching = True
        try:
            with call.likeness.noting_reads() as read:
                result = run()
        finally:
            self._is_watching = False
        with contextlib.suppress(Unlike):
            expect(call.has_changed_nothing() and self._marks() == marks and call.hidden.grad_fn is node)
            output, labels = forward.end(call, result), frozenset(read)
            is_same = row is not None and (row.forward.outline, row.read) == (forward.outline, labels)
            if row and is_same:
                self._confirmed.add((call.stack, forward.order))
                if row.backward:
                    row.backward.follow(call, output, forward.slots)
            is_confirmed = (call.stack, forward.order) in self._confirmed
            self._expect_next(_Row(forward, labels, call.key(labels), is_confirmed), call, output)
        return result

    def _marks(self) -> Hashable:
        """Counts that change when a layer reads a value, or does other work that only a trace takes down."""
        tracing, unknowns = self._tracing, self._tracing.unknowns
        values = unknowns.guess_count, unknowns.draw_count, unknowns.values_read
        others = tracing.part(Compilation).graphs, len(tracing.part(LongLoops).lines), self._scripted.total()
        return *values, *others, tracing.host.held

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that autograd calls, to note if it finds the layers unlike."""

        def guarded(*args: Any) -> Any:
            try:
                expect(self.is_plain_backward)
                return function(*args)
            except Unlike:
                self.is_contradicted = True
                raise

        return guarded


def _has_follower(call: LayerCall, read: frozenset[str]) -> bool:
    """Whether the next layer can show the backward pass. The last cannot, since it sets up workspaces."""
    stack = call.stack
    follower = stack.layer(call.place + 1) if stack.layer(call.place + 2) is not None else None
    return follower is not None and Likeness(follower, stack.labels).key(read) == call.likeness.key(read)
