"""Decides, for each piece of a step, whether it is traced or runs hollow, and checks that a hollow one was right to.

A piece begins with a call of a model, an optimizer or the clipping of gradients. It ends as soon as nothing is left
of the work inside those calls but their outputs and the weights' gradients: at once for a call without gradients,
and otherwise after the backward pass. The script's own operators, in a piece or between two, are always traced.

A traced piece that leaves no other mark is a `Template`. A later piece that starts like a template runs hollow, and
stands for that template if all its further calls, its own operators and its backward passes are the template's too.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from oomcheck.meta.backward import in_backward
from oomcheck.meta.layouts import Layout
from oomcheck.meta.recorder import Events, RecordedAllocation, made_in
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import allocation_of, is_meta, is_static
from oomcheck.meta.symbolic.algebra import Expr
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.meta.values.recipes import symbols_in
from oomcheck.run.hollow import symbols
from oomcheck.run.hollow.calls import Arguments, Blank, Maker, TracedCall
from oomcheck.run.hollow.graphs import PendingGraph, keep_alive, mark_call, new_outputs, reached_from
from oomcheck.run.hollow.symbols import Values
from oomcheck.run.hollow.templates import Backward, Match, Piece, Point, Template, kind_of
from oomcheck.run.precedents import Precedents
from oomcheck.trace.format import Action
from oomcheck.trace.symbols import Shape
from oomcheck.tracing.long_loops.state import LongLoops
from oomcheck.tracing.patches.sparse import Sparse
from oomcheck.tracing.variables.model_state import identity
from oomcheck.tracing.variables.trees import Tree

Entered = tuple[Sequence[Tensor], Sequence[Size]]
"""A call's tensors, and the symbols of its numbers that vary."""

_SPOT_CHECK_GAP = 0.02
"""The share of a piece's bytes by which a spot check may differ from its template before it counts as a change."""


class Pieces:
    def __init__(self, tracing: Tracing) -> None:
        self._tracing, self._recorder = tracing, tracing.recorder
        self._templates: dict[Hashable, list[Template]] = defaultdict(list)
        """By the key of their first call, and by `Piece.left`."""
        self.closed: list[Piece] = []
        """The pieces of the running step that have ended."""
        self.is_contradicted = False
        """Whether a piece that would have run hollow, and was traced as a spot check, differed from its template."""
        self.has_run_hollow = self.was_hollow = False
        """Whether any call has run hollow, and whether the latest call or backward pass repeated a template's."""
        self._open: Piece | None = None
        self._first_guards: dict[frozenset[str], list[tuple[Expr, bool]]] = {}
        self._guards_before = 0
        self._left: list[RecordedAllocation] = []
        """What models' calls have left where no `ModelState` sees it, as FSDP does with gradients under `no_sync`."""
        self._reset()
        self._recorder.on_use = self._note_use
        tracing.algebra.ignores_guards = self.in_own_code

    def _reset(self) -> None:
        self._open, self._position, self._hidden_bytes = None, 0, 0
        self._points: list[Point] = []
        self._weights: dict[int, weakref.ref[Tensor]] = {}
        """Held weakly, since the script may drop weights that it put in for one call, as with `functional_call`."""
        self._unchanged: list[Callable[[], bool]] = []
        self._nodes: list[range] = []
        """The autograd nodes that its calls made."""
        self._last_own_node = 0
        self._inner: list[RecordedAllocation] = []
        self._replaceable: list[RecordedAllocation] = []
        self._graphs: weakref.WeakSet[PendingGraph] = weakref.WeakSet()
        """The graphs that still wait for their backward pass. One may have saved nothing, as a single layer does."""
        self._can_repeat, self._in_call = True, False

    def in_own_code(self) -> bool:
        """Whether the script's own operators are running, or their part of a backward pass."""
        if self._in_call or len(self._recorder.modules) > 1:
            return False
        if not in_backward():
            return True
        node = torch._C._current_autograd_node()
        return node is not None and self._is_own_node(node._sequence_nr())

    def _is_own_node(self, number: int) -> bool:
        return 0 <= number < self._last_own_node and not any(number in nodes for nodes in self._nodes)

    def _note_use(self, allocation: RecordedAllocation) -> None:
        """Notes the script's use of a tensor that left a model by a side door, such as a hook.

        That tensor would be missing after a hollow call.
        """
        if allocation.escapes and self.in_own_code() and not in_backward():
            allocation.escapes()

    def call(
        self,
        arguments: Arguments,
        batch: Shape,
        *,
        may_be_hollow: bool,
        enter: Callable[[], Entered],
        run: Callable[[], Any],
        can_repeat: bool = True,
        weights: Sequence[Tensor] = (),
        is_unchanged: Callable[[], bool] = lambda: True,
    ) -> Any:
        """The result of `run`, or a hollow one. `enter` readies the arguments for a trace."""
        if self._open is None:
            self._left = [each for each in self._left if each.freed_in is None]
            left = len(self._left) if weights else 0
            matches = list(self._starting(arguments.key, batch, left))
            self._open = Piece(len(self._recorder.events), batch, left, False, matches)
            self._position, self._guards_before = self._open.start, len(self._tracing.algebra.guards)
        else:
            self._pass_own_operators()
        piece = self._open
        self._follow(piece, arguments)
        if len(piece.seen) == 1 and piece.matches:
            piece.starts_as_a_template, piece.is_hollow = True, may_be_hollow
        leaves = {identity(weight): weakref.ref(weight) for weight in weights if weight.is_leaf}
        self._weights.update(leaves)
        self._can_repeat &= len(leaves) == len(weights)  # a hollow call has no way back to weights that were computed
        piece.given += map(allocation_of, arguments.tensors)
        self._can_repeat &= can_repeat
        first_node, self._in_call = torch._C._autograd._get_sequence_nr(), True
        try:
            self.was_hollow = piece.is_hollow and bool(piece.matches)
            if self.was_hollow:
                result = self._repeat(piece, arguments)
            else:
                piece.has_traced_call = True
                tensors, integers = enter()
                result = self._trace(piece, arguments._replace(tensors=tensors), integers, run)
                if not is_unchanged():  # its backward pass may yet undo the change
                    self._unchanged.append(is_unchanged)
        except BaseException:
            self._can_repeat, piece.matches = False, []
            raise
        finally:
            self._in_call, self._position = False, len(self._recorder.events)
            self._nodes.append(range(first_node, torch._C._autograd._get_sequence_nr()))
        if torch.is_grad_enabled():
            outputs = new_outputs(Tree(result).tensors, arguments.tensors)
            mark_call(len(piece.seen), outputs, arguments.tensors)
            keep_alive(weights if self.was_hollow else (), outputs)
        self._close_if_done()
        return result

    def cannot_repeat(self) -> None:
        self._can_repeat = False

    @property
    def is_open(self) -> bool:
        """Whether the next call will be a part of a piece that has begun."""
        return self._open is not None

    @property
    def is_in_call(self) -> bool:
        return self._in_call

    @property
    def last_event(self) -> int:
        """The end of the step's latest call or backward pass."""
        return self._position if self._open else self.closed[-1].end if self.closed else 0

    def _starting(self, key: Hashable, batch: Shape, left: int) -> Iterator[Match]:
        """The valid templates that start with this call and can take this batch, the latest first."""
        for template in reversed(self._templates.get((key, left), ())):
            if template.is_valid and (values := template.values_for(self._tracing, batch)) is not None:
                yield Match(template, values)

    def _follow(self, piece: Piece, seen: Any) -> None:
        """Drops the templates that do something else at this point."""
        piece.matches = [match for match in piece.matches if self._agrees(match, len(piece.seen), seen)]
        piece.seen.append(seen._replace(tensors=(), state=tuple) if type(seen) is Arguments else seen)

    def _agrees(self, match: Match, at: int, seen: Any, *, with_values: bool = True) -> bool:
        """Whether a template has at point `at` what was seen there. It binds further symbols in the match's values."""
        template, values = match
        point = template.points[at] if at < len(template.points) else None
        if type(seen) is not Arguments:
            return bool(seen == (point.key if type(point) is Backward else point))
        return (
            type(point) is TracedCall
            and point.key == seen.key
            and symbols.bind(point.pattern, seen.numbers, values, template.symbols)
            and self._tracing.part(Precedents).follow((template.number, *values.items()), template.holds_at(values))
            and (point.reads_the_same(self._tracing, seen, values) if with_values else not point.reads_counts)
        )

    def _repeat(self, piece: Piece, arguments: Arguments) -> Any:
        template, values = piece.matches[0]
        call = template.points[len(piece.seen) - 1]
        assert isinstance(call, TracedCall)
        self.has_run_hollow = True
        self._recorder.hold(call.held)
        self._hidden_bytes += call.held
        return call.repeat(self._tracing, arguments, values)

    def _trace(self, piece: Piece, arguments: Arguments, integers: Sequence[Size], run: Callable[[], Any]) -> Any:
        tracing, start = self._tracing, len(self._recorder.events)
        pattern = [size for each in arguments.tensors for size in symbols.numbers_of(each, symbols.form_of(each))]
        pattern += integers
        call = TracedCall.begin(arguments.key, pattern, arguments.tensors)
        piece.symbols |= {name for name in symbols_in(pattern) if name in tracing.shape}
        tracing.unknowns.readings, tracing.unknowns.lengths_given = call.readings, symbols.lengths_among(pattern)
        try:
            result = run()
        finally:
            tracing.unknowns.readings = None
        made = self._take_inner(self._recorder.events[start:])
        outputs = call.end(result, arguments, made)
        self._can_repeat &= outputs is not None
        for output in call.outputs:
            symbols.pin_floats(tracing.algebra, output.values.symbols if output.values else ())
            if output.blank and output.blank.allocation:
                output.blank.allocation.is_inner, output.blank.allocation.escapes = False, None
        self._graphs.add(PendingGraph(new_outputs(outputs or (), arguments.tensors)))
        for tensor in outputs or ():
            _keep_symbols_in_gradient(tensor)
        call.held = sum(hint(each.request.size) for each in made if each.is_inner and each.freed_in is None)
        piece.reads_counts |= call.reads_counts
        self._points.append(call)
        return result

    def _take_inner(self, events: Events) -> set[RecordedAllocation]:
        """Marks what these events allocate as work inside a call, and notes which older inner tensors they free."""
        made, piece = made_in(events), self._open
        for allocation in made:
            allocation.is_inner = True
        alive = [allocation for allocation in made if allocation.freed_in is None]
        self._inner += alive
        for allocation in alive:
            allocation.escapes = lambda: self._note_escape(piece)
        self._replaceable += [each for action, each in events if action == Action.FREE and each.is_inner]
        return set(made)

    def _note_escape(self, piece: Piece | None) -> None:
        self._can_repeat &= piece is not self._open

    def _pass_own_operators(self, is_own: Callable[[RecordedAllocation], bool] = lambda _: True) -> None:
        """Adds a point for what the script itself has allocated since the last one."""
        assert self._open
        own = [each for each in made_in(self._recorder.events[self._position :]) if is_own(each)]
        self._position = len(self._recorder.events)
        self._open.own += own
        kinds = tuple(map(kind_of, own))
        self._follow(self._open, kinds)
        self._points.append(kinds)

    def backward(self, run: Callable[[], Any], roots: Sequence[Any], *, keeps_graph: bool, is_plain: bool) -> Any:
        """Runs a backward pass as a part of the open piece.

        A plain one accumulates into every weight's `.grad`, and builds no graph of its own.
        """
        piece = self._open
        self._last_own_node = torch._C._autograd._get_sequence_nr()
        self.was_hollow = False
        if piece is None:
            return run()
        self._pass_own_operators()
        lacking = [weight for weight in self._living_weights() if weight.requires_grad and weight.grad is None]
        key = "backward", keeps_graph, is_plain, tuple(map(identity, lacking)), reached_from(roots)
        self._follow(piece, key)
        self._can_repeat &= is_plain
        at, start = len(piece.seen) - 1, len(self._recorder.events)
        result = run()
        inner = [
            (action, each)
            for action, each in self._recorder.events[start:]
            if action != Action.ALLOCATE or not self._is_own_node(each.node)
        ]
        made = self._take_inner(inner)
        self._points.append(Backward(key, [] if piece.is_hollow else self._gradients(lacking, made)))
        self._pass_own_operators(lambda allocation: allocation not in made)
        if piece.is_hollow:
            self.was_hollow = bool(piece.matches)
            self._make_gradients(piece, at, lacking)
        self._graphs -= {graph for graph in self._graphs if graph.has_run and not keeps_graph}
        self._close_if_done(frees_graph=not keeps_graph)
        return result

    def _living_weights(self) -> list[Tensor]:
        return [weight for reference in self._weights.values() if (weight := reference()) is not None]

    def _gradients(self, weights: Sequence[Tensor], made: set[RecordedAllocation]) -> list[tuple[Any, Blank]]:
        """Blanks for the gradients that a traced backward pass gave these weights. They are no inner work."""
        self._can_repeat &= not any(type(each.grad) is Sparse for each in self._living_weights())
        found = [
            (weakref.ref(each), Blank.of(each.grad, made))
            for each in weights
            if each.grad is not None and type(each.grad) is not Sparse
        ]
        for _, blank in found:
            if blank.allocation:
                blank.allocation.is_inner, blank.allocation.escapes = False, None
        return found

    def _make_gradients(self, piece: Piece, at: int, lacking: Sequence[Tensor]) -> None:
        """Gives the weights the gradients that the template's backward pass made."""
        if not piece.matches:  # nothing is counted for this piece, but the script goes on and may need them
            for weight in (weight for weight in lacking if weight.grad is None):
                weight.grad = torch.empty_like(weight)
            return
        template, values = piece.matches[0]
        backward, maker = template.points[at], Maker(self._tracing, values)
        assert isinstance(backward, Backward)
        with torch._C._DisableTorchDispatch():
            for reference, blank in backward.gradients:
                if (trained := reference()) is not None and trained.grad is None:
                    trained.grad = maker.make(blank)
        self._position = len(self._recorder.events)

    def autocast_ends(self) -> None:
        """Notes that autocast has dropped its copies of the weights, which may be all that was left of a call."""
        if self._open and not self._in_call and not in_backward():
            self._pass_own_operators()
            self._follow(self._open, ("autocast ends",))
            self._points.append(("autocast ends",))
            self._close_if_done()

    def _close_if_done(self, *, frees_graph: bool = False) -> None:
        piece = self._open
        assert piece
        if not piece.is_hollow:
            if not self._graphs and (replaced := self._replacements()) is not None:
                self._close(piece, replaced)
        elif match := next((each for each in piece.matches if len(each.template.points) == len(piece.seen)), None):
            piece.match = None if self._replacements() is None else match
            self._close(piece, None)
        elif frees_graph and not piece.matches:
            self._close(piece, None)

    def _replacements(self) -> dict[RecordedAllocation, RecordedAllocation] | None:
        """Pairs each inner tensor that is still alive with an older one like it that was freed, if each has one."""
        alive = self._inner = [each for each in self._inner if each.is_inner and each.freed_in is None]
        step = len(self._recorder.programs) - 1
        older: dict[Hashable, list[RecordedAllocation]] = defaultdict(list)
        for allocation in self._replaceable:
            if allocation.made_in < step:
                older[allocation.site.module, kind_of(allocation)].append(allocation)
        wanted = Counter((each.site.module, kind_of(each)) for each in alive if hint(each.request.size))
        if any(len(older[kind]) < count for kind, count in wanted.items()):
            return None
        replaced = {older[each.site.module, kind_of(each)].pop(): each for each in alive if hint(each.request.size)}
        self._can_repeat &= not any(older.values())  # it freed something for good
        return replaced

    def finish_step(self, end: int | None = None) -> list[Piece]:
        """Gives the step's pieces. One that is still open ends at event `end`, and can be no template."""
        if self._open:
            self._open.match = None
            self._close(self._open, None, end)
        closed, self.closed = self.closed, []
        return closed

    def _close(
        self, piece: Piece, replaced: dict[RecordedAllocation, RecordedAllocation] | None, end: int | None = None
    ) -> None:
        piece.end = len(self._recorder.events) if end is None else max(end, self._position)
        self._recorder.hold(-self._hidden_bytes)
        if not piece.is_hollow:
            is_repeatable = replaced is not None and self._can_repeat and all(test() for test in self._unchanged)
            piece.guards = self._guards_of(piece, every=is_repeatable)
            rounds_run = self._tracing.part(LongLoops).rounds_run
            piece.short_loops = {count: ran for count, ran in rounds_run.items() if count.symbols <= piece.symbols}
            if is_repeatable:
                self._add_template(piece, replaced or {})
        if self._weights and not self._graphs:
            self._left += [each for each in self._inner if each.is_inner and each.freed_in is None]
        piece.matches = []
        self.closed.append(piece)
        self._reset()

    def _guards_of(self, piece: Piece, *, every: bool) -> list[tuple[Expr, bool]]:
        """The guards on a piece's symbols.

        A guard is noted only the first time that it is met, so those of earlier pieces count too. A piece that will
        never run hollow makes do with its own and the first one's, or they would keep adding up.
        """
        if not piece.symbols:
            return []
        guards, key = self._tracing.algebra.guards, frozenset(piece.symbols)
        start = 0 if every or key not in self._first_guards else self._guards_before
        found = [(each, truth) for each, truth in islice(guards.items(), start, None) if each.symbols <= key]
        return found if (first := self._first_guards.setdefault(key, found)) is found or every else [*first, *found]

    def _add_template(self, piece: Piece, replaced: dict[RecordedAllocation, RecordedAllocation]) -> None:
        """Keeps a traced piece as a template, or compares it with the template that it has followed to the end."""
        events = self._recorder.events[piece.start : piece.end]
        template = Template(
            (len(self._recorder.programs), len(self.closed)),
            self._points,
            events,
            piece.own,
            replaced,
            frozenset(piece.symbols),
            piece.guards,
            piece.short_loops,
            piece.given,
        )
        twin = next((each for each in piece.matches if len(each.template.points) == len(piece.seen)), None)
        for allocation in replaced.values():
            allocation.escapes = lambda: setattr(twin.template if twin else template, "is_valid", False)
        if twin:
            own, expected = (
                template.inner_bytes(Values(self._tracing.algebra, {})),
                twin.template.inner_bytes(twin.values),
            )
            self.is_contradicted |= abs(own - expected) > _SPOT_CHECK_GAP * max(own, expected) and self.has_run_hollow
        else:
            self._templates[piece.seen[0].key, piece.left].append(template)
        piece.is_template = True

    def find_match(self, piece: Piece) -> Match | None:
        """A template for a hollow piece that had none while it ran, from among those that were traced later."""
        if piece.has_traced_call:
            return None
        for match in self._starting(piece.seen[0].key, piece.batch, piece.left):
            if len(match.template.points) == len(piece.seen) and all(
                self._agrees(match, at, seen, with_values=False) for at, seen in enumerate(piece.seen)
            ):
                return match
        return None


def _keep_symbols_in_gradient(output: Tensor) -> None:
    """Gives an output's gradient the output's symbolic sizes.

    The script's own operators may mix in plain sizes, which must not go back into the model.
    """
    if not (output.requires_grad and output.grad_fn and is_meta(output)) or is_static(Layout.of(output)):
        return
    shape = tuple(output.shape)

    def with_symbols(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or type(gradient) is not Tensor or gradient.requires_grad:
            return None
        layout = symbols.layout_with(gradient, shape)
        return None if layout is None else symbols.alias(gradient, layout)

    output.register_hook(with_symbols)
