"""Runs each outermost call of a script's models, optimizers and clipping, traced or hollow."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomcheck.cuda.autocast import Autocast
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import is_meta
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import really
from oomcheck.run.hollow import symbols
from oomcheck.run.hollow.calls import Arguments
from oomcheck.run.hollow.pieces import Entered, Pieces
from oomcheck.run.hollow.symbols import Door, Values
from oomcheck.run.hollow.templates import Piece
from oomcheck.run.precedents import Precedents
from oomcheck.run.steps import Step
from oomcheck.trace.symbols import Shape
from oomcheck.tracing.dispatch.state import Dispatch
from oomcheck.tracing.garbage import full_collections
from oomcheck.tracing.long_loops.state import LongLoops
from oomcheck.tracing.modes import modes
from oomcheck.tracing.patches.sparse import Sparse
from oomcheck.tracing.variables.model_state import ModelState
from oomcheck.tracing.variables.replaced import replacements
from oomcheck.tracing.variables.trees import Tree, rebuilt, with_arguments

_FIRST_SPOT_CHECK, _CLOSEST_SPOT_CHECKS = 64, 16
_TRACED_AFTER_MISS = 2
_MOST_KEYS = 4096


class Rehearsal:
    def __init__(self, tracing: Tracing, traced_steps: Iterable[int] | None, *, symbolic: bool) -> None:
        """`traced_steps` are those that may not run hollow, by their count in the run. None says that none may."""
        self._tracing, self._symbolic = tracing, symbolic
        self.pieces, self.door = Pieces(tracing), Door(tracing)
        self._may_ever_be_hollow, self.traced_steps = traced_steps is not None, set(traced_steps or ())
        self._may_be_hollow = False
        self._misleading: set[Hashable] = set()
        """The keys of the calls that have a template, but last began a piece which could not be repeated."""
        self.has_lost_a_piece = False
        """Whether a piece has run hollow that no trace of this pass is likely to stand for."""
        self._step: Step | None = None
        self._spot_check, self._latest_spot_check = _FIRST_SPOT_CHECK, 0
        self.is_near_the_end: Callable[[], bool] = lambda: False
        self._misses: dict[Hashable, list[int]] = defaultdict(list)
        """For each signature of a hollow piece that had no template, the steps in which it came."""
        self._recurring: dict[Hashable, tuple[int, int]] = {}
        """For the signatures that came twice and still have no template, a step and the distance to the next."""
        self._missed: list[tuple[int, Piece]] = []
        self._count = 0
        self._keep_symbols: list[tuple[weakref.ref[nn.Module], str]] = []
        """The models that have kept something symbolic in this step, each with the method that was called."""
        self._keys: dict[Hashable, object] = {}
        self._calls_closure_once: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        tracing.part(Autocast).on_end = self.pieces.autocast_ends

    def begin_step(self, step: Step, count: int, rehearsed: int) -> None:
        """Decides whether the step's calls may run hollow.

        `count` includes the skipped steps, and `rehearsed` does not.
        """
        is_spot_check = rehearsed == self._spot_check
        self._spot_check *= 2 if is_spot_check else 1
        # Whatever changed unseen after the last of those, and stayed so, shows at the end.
        is_spot_check |= rehearsed - self._latest_spot_check >= _CLOSEST_SPOT_CHECKS and self.is_near_the_end()
        self._latest_spot_check = rehearsed if is_spot_check else self._latest_spot_check
        self._step, self._count = step, count
        if any((count - start) % gap == 0 for start, gap in self._recurring.values()):
            self.traced_steps.add(count)
        self._may_be_hollow = self._may_ever_be_hollow and not is_spot_check and count not in self.traced_steps

    def finish_step(self, step: Step, end: int | None) -> None:
        step.pieces = self.pieces.finish_step(end)
        self.door.close()
        self._tracing.part(LongLoops).rounds_run.clear()
        for reference, method in self._keep_symbols:
            if (model := reference()) is not None:
                symbols.drop_from(_state_of(model, method))
        self._keep_symbols.clear()
        for piece in step.pieces:
            if piece.is_hollow and not piece.match:
                self._note_miss(piece)
            elif self._recurring and piece.is_template:
                self._recurring.pop(piece.signature, None)
        self._note_misleading([piece for piece in step.pieces if piece.starts_as_a_template and not piece.is_hollow])
        if step.fed and step.pieces:
            step.fed.feed.loader.holds_at = functools.partial(self._holds_at, step)
            step.fed.feed.loader.reads_counts |= step.reads_counts

    def _note_misleading(self, traced: Sequence[Piece]) -> None:
        """Updates `_misleading` from the traced pieces of a step that might have run hollow."""
        self._misleading -= {piece.seen[0].key for piece in traced}
        self._misleading |= (keys := {piece.seen[0].key for piece in traced if not piece.is_template})
        self.has_lost_a_piece |= bool(keys) and any(piece.seen[0].key in keys for _, piece in self._missed)

    def _note_miss(self, piece: Piece) -> None:
        """Notes a hollow piece with no template, and chooses later steps to trace.

        Something new has begun, or comes again after as many steps. Either way a later trace can stand for it.
        """
        steps = self._misses[piece.signature]
        steps.append(self._count)
        self._missed.append((self._count, piece))
        self.has_lost_a_piece |= piece.has_traced_call
        if len(steps) == 1:
            self.traced_steps.update(range(self._count + 1, self._count + 1 + _TRACED_AFTER_MISS))
        elif not self.pieces.find_match(piece):
            self._recurring[piece.signature] = steps[-1], max(steps[-1] - steps[-2], 1)

    def unmatched_steps(self) -> set[int]:
        """Matches the hollow pieces that had no template, and gives steps that another pass must trace for the rest."""
        wanted: dict[Hashable, list[int]] = defaultdict(list)
        for count, piece in self._missed:
            piece.match = self.pieces.find_match(piece)
            if not piece.match:
                wanted[count if piece.has_traced_call else (piece.left, *piece.seen)].append(count)
        # The first of a kind may set something up, and so be no template.
        return {count for counts in wanted.values() for count in counts[:2]}

    def _holds_at(self, step: Step, shape: Shape) -> bool:
        """Whether the replay will work this step out at another shape, which it does for none that is exact."""
        guards_hold, dims = functools.partial(self._guards_hold, step.pieces), step.dims
        takes_it = bool(dims) and shape.keys() >= dims
        holds = takes_it and guards_hold(shape) and not step.is_exact(step.batch, guards_hold)
        return self._tracing.part(Precedents).follow(("holds", step.number, *shape.items()), holds)

    def _guards_hold(self, pieces: Sequence[Piece], shape: Shape) -> bool:
        for traced in (piece.traced for piece in pieces):
            sizes = {name: shape[symbols.dim_named(name) or ""] for name in traced.symbols}
            values = Values(self._tracing.algebra, sizes)
            if not all(bool(values.evaluate(condition)) == truth for condition, truth in traced.guards):
                return False
        return True

    def _key(self, *parts: Hashable) -> object:
        """One small object for all that are equal, since a model's description is long."""
        if len(self._keys) > _MOST_KEYS:  # something changes in every step, so that no key comes twice
            self._keys.clear()
        return self._keys.setdefault(parts, object())

    def call_model(self, call: Callable[..., Any], model: nn.Module, args: Any, kwargs: Any) -> Any:
        """Calls a model, traced or hollow, under a key of all that could change what the call allocates."""
        if self._step is None or self._tracing.decoding or torch._C._are_functorch_transforms_active():
            return call(model, *args, **kwargs)
        method = getattr(call, "__name__", "")
        scalars = self.door.varying_numbers((id(model), method), args, kwargs) if self._symbolic else {}
        tree = Tree(with_arguments(args, kwargs, {place: type(value) for place, value in scalars.items()}))
        state = _state_of(model, method)
        self._tracing.part(Dispatch).operators += len(state.weights)  # each costs about as much, hollow or not
        forms = tuple(map(symbols.form_of, tree.tensors))
        numbers = tuple(
            hint(n) for each, form in zip(tree.tensors, forms, strict=True) for n in symbols.numbers_of(each, form)
        )
        varying = self.door.note((id(model), forms), numbers)
        gradients = tuple(weight.grad is None for weight in state.weights) if torch.is_grad_enabled() else ()
        on_host = () if self._symbolic and tree.is_whole else tuple(map(_values_on_host, tree.tensors))
        # An evaluation that leaves the gradients on starts as training does, and has no backward pass.
        trains = self._step.fed.feed.loader.trains if self._step.fed and torch.is_grad_enabled() else None
        key = self._key(
            id(model),
            trains,
            self._tracing.unknowns.flipped,
            method,
            state.description,
            gradients,
            modes(self._tracing),
            bool(self._tracing.part(Autocast).copies) and not self.pieces.is_open,  # a hollow call makes no copies
            tree.outline,
            state.attached_to(tree.tensors),
            forms,
            on_host,
        )
        batch = self._step.batch if self._step.fed else {}
        given, entered, is_copied = (args, kwargs), tree, False
        others: Sequence[Tensor] | None = state.other_tensors

        def enter() -> Entered:
            nonlocal given, entered, is_copied, others
            others = None
            if not self._symbolic:
                return tree.tensors, ()
            tensors = self.door.enter(tree.tensors, batch, varying, replaces=tree.is_whole)
            if is_copied := any(new is not old for new, old in zip(tensors, tree.tensors, strict=True)):
                given = rebuilt(tree.outline, tensors)
            pairs = {place: self.door.enter_number(value, batch) for place, value in scalars.items()}
            given = with_arguments(*given, {place: number for place, (number, _) in pairs.items()})
            entered = Tree(given)
            return entered.tensors, [symbol for _, symbol in pairs.values()]

        def run() -> Any:
            collections = full_collections()
            result = call(model, *given[0], **given[1])
            if full_collections() > collections:  # a hollow call would not free what this one did
                self.pieces.cannot_repeat()
            if Tree(given).outline != entered.outline:  # it wrote to a container that it was given
                if is_copied:
                    raise RuntimeError("the model changes its arguments, of which it was given copies")
                self.pieces.cannot_repeat()
            return result

        def is_unchanged() -> bool:
            after = None if (now := reference()) is None else _state_of(now, method)
            if after and after.has_symbols:
                self._keep_symbols.append((reference, method))
            return after is not None and after.description == described

        def other_tensors() -> Sequence[Tensor]:
            return _state_of(model, method).other_tensors if others is None else others

        described, reference = state.description, weakref.ref(model)
        can_repeat = tree.is_whole and not state.has_symbols
        numbers += tuple(map(self.door.code_of, scalars.values()))
        arguments = Arguments(key, numbers, tree.tensors, other_tensors)
        weights, state = state.weights, None  # type: ignore[assignment]
        return self.pieces.call(
            arguments,
            batch,
            may_be_hollow=self._may_be_hollow and key not in self._misleading,
            can_repeat=can_repeat,
            enter=enter,
            run=run,
            weights=weights,
            is_unchanged=is_unchanged,
        )

    def call_on_weights(self, what: Hashable, weights: Sequence[Tensor], run: Callable[[], Any]) -> Any:
        """Runs, traced or hollow, a PyTorch function whose memory follows from the weights that have a gradient."""
        gradients: Any = tuple([type(each.grad) if each.is_leaf else Tensor for each in weights])
        if self._step is None or Sparse in gradients:
            return run()
        described = tuple([(hint(each.numel()), each.dtype) for each in weights])
        arguments = Arguments(self._key(what, gradients, described, self._tracing.recorder.stream), (), ())
        return self.pieces.call(arguments, {}, may_be_hollow=self._may_be_hollow, enter=lambda: ((), ()), run=run)

    def step_optimizer(self, step: Callable[..., Any], optimizer: Optimizer, closure: Any) -> Any:
        """Steps one of PyTorch's own optimizers, traced or hollow.

        Any other may count its steps and do more in some.
        """
        if closure is not None and not self._calls_closure_once.get(optimizer):
            return self._learn_closure(step, optimizer, closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = optimizer.param_groups
        settings = tuple(
            (name, value and True)
            for group in groups
            for name, value in group.items()
            if type(value) in (bool, int, float)
        )
        weights = [weight for group in groups for weight in group["params"]]
        what = (
            id(optimizer),
            sum(map(_size_of_state, optimizer.state.values())),
            tuple(each for each in settings if each[0] != "lr"),
        )
        self.call_on_weights(what, weights, lambda: step(optimizer))
        return loss

    def _learn_closure(self, step: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Steps the optimizer as it is, and notes whether it calls its closure just once."""
        calls: list[None] = []

        def counted() -> Any:
            calls.append(None)
            return closure()

        result = step(optimizer, counted)
        self._calls_closure_once.setdefault(optimizer, len(calls) == 1 and not isinstance(optimizer, torch.optim.LBFGS))
        return result


def _state_of(model: nn.Module, method: str) -> ModelState:
    return ModelState(model, method, also=replacements())


def _size_of_state(state: Any) -> int:
    return len(state) if isinstance(state, dict) else 1


def _values_on_host(tensor: Tensor) -> Hashable:
    """A hash of a real tensor's values, or None for floats of several axes and for a tensor with no plain values.

    Nothing notes what a model reads from a real tensor, so all of it counts.
    """
    if is_meta(tensor) or tensor.layout != torch.strided or (tensor.is_floating_point() and tensor.dim() > 1):
        return None
    with really():
        return hash(tuple(tensor.flatten().tolist()))
