"""Cuts the script's run into steps, and finds its models and optimizers, from the hooks that every script passes.

A step is one batch. It begins with the first call of a model on a new batch, and reaches back to where that batch was
fetched. The fetch alone is no boundary: the Trainer fetches all the batches of an update at once, and Accelerate one
ahead. Without a loader, each call of a model after a backward pass begins one.
"""

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from oomcheck.integrations.install import running_framework
from oomcheck.meta.backward import in_backward
from oomcheck.meta.recorder import made_in
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import allocation_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.run.batches.feeds import Fed, Feed
from oomcheck.run.hollow.rehearsal import Rehearsal
from oomcheck.run.jumps import library_code
from oomcheck.run.jumps.budget import Budget
from oomcheck.run.jumps.loops import RunningLoop
from oomcheck.run.models import SeenModel, seen_model
from oomcheck.run.precedents import Precedents
from oomcheck.run.steps import Step, Steps
from oomcheck.trace.labels import OUTSIDE_STEPS, Category, Phase
from oomcheck.tracing import failures
from oomcheck.tracing.annotator import Annotator, SymbolValues
from oomcheck.tracing.dispatch.state import Dispatch
from oomcheck.tracing.garbage import Garbage
from oomcheck.tracing.observer import Observer, wrapped_by
from oomcheck.tracing.patches.data_ptr import NativeCalls

_SETTLED = 2
"""The first so many updates leave reference cycles as they import and set up."""
OWNERS = WeakIdKeyDictionary()  # by identity, since a module may overload `==`, as a torchmetrics `Metric` does
"""For each module, the module that it was first made a part of."""


class ScriptObserver(Observer):
    def __init__(self, tracing: Tracing, rehearsal: Rehearsal, budget: Budget) -> None:
        super().__init__(tracing)
        self.rehearsal, self._budget, self.steps = rehearsal, budget, Steps(tracing.recorder)
        self.step: Step | None = None
        self.on_step: Callable[[], None] = lambda: None
        self.on_backward: Callable[[], None] = lambda: None
        self.optimizers: dict[str, None] = {}
        self.framework = ""
        self.autocast: torch.dtype | None = None
        self.updates = self.period = 0
        """The optimizer's steps that were really run, and `Step.period` for the next step."""
        self.recomputes = False
        self._batches_of_updates = Counter[int]()
        self.batches_queued = 0
        """How many batches the workers of a loader make ahead."""
        self.feeds: list[Feed] = []
        self._fetched: list[Feed] = []
        """The feeds that were asked for a batch since the step began."""
        self._cut_at: int | None = None
        """Where among the step's events the next one would begin."""
        self._accumulated, self._returned_at, self._operators = 0, 0, 0.0
        self._wrappers: list[weakref.ref[nn.Module]] = []
        self.seen_models: dict[str, SeenModel] = {}
        self._garbage = Garbage(tracing)
        self._thread = threading.current_thread()

    @property
    def outside_models(self) -> bool:
        return len(self.recorder.modules) == 1 and not in_backward()

    @property
    def accumulation(self) -> int:
        """The batches of the usual update. An epoch's last may have fewer, and the first one more, after a warm-up."""
        counts = +self._batches_of_updates
        return max(counts, key=lambda batches: (batches * counts[batches], batches), default=1)

    @property
    def accumulated(self) -> int:
        """The batches since the last update, the running one included."""
        step = self.step
        return self._accumulated if not (step and step.trains) else 0 if step.updates else step.accumulated + 1

    @property
    def runs_own_code(self) -> bool:
        """Whether the thread that trains is in the script's loop, and in none of the calls that it makes."""
        is_inside = self.rehearsal.pieces.is_in_call or self.tracing.fetching
        return self.outside_models and not is_inside and threading.current_thread() is self._thread

    def lengths(self, sizes: SymbolValues, dim: str) -> Tensor:
        """The samples' lengths as plain values, since a rehearsal's batches are plain until they enter a model."""
        return Annotator.lengths(self, sizes, dim)

    def epoch_starts(self, feed: Feed) -> None:
        """Takes a new feed, and drops those that are done with.

        A script that fetches nothing ahead has passed over whatever still waits from the loader's last epoch.
        """
        for earlier in self.feeds:
            if earlier.loader is feed.loader and earlier.ended and earlier.depth == 0:
                earlier.waiting.clear()
        self.feeds = [each for each in self.feeds if not each.abandoned and (each.waiting or not each.ended)]
        self.feeds.append(feed)

    @contextlib.contextmanager
    def fetching_from(self, feed: Feed) -> Iterator[None]:
        if feed not in self._fetched:
            self._fetched.append(feed)
        started, phase, cut = self.tracing.started, self.recorder.phase, len(self.recorder.events)
        is_prefetcher = threading.current_thread() is not self._thread  # its timing says nothing of the steps
        try:
            with contextlib.nullcontext() if is_prefetcher else self.fetching():
                yield
        finally:
            feed.asked_after_last_step = feed.ended and not feed.waiting
        if not is_prefetcher and self._cut_at is None:
            self._cut_at = cut
        if not started and not is_prefetcher:  # it may only be a look at the first batch, with no model built yet
            self.tracing.started = False
            self.recorder.enter(phase)

    def iteration_ends(self, loop: RunningLoop) -> None:
        """Marks where the next step of a loop with no loader reaches back to.

        What follows a loop belongs to its last update.
        """
        step = self.step
        if self._cut_at is None and step and step.fed is None and (loop.remaining > 0 or not step.trains):
            self._cut_at = len(self.recorder.events)

    def call_module(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self.outside_models:
            if self.autocast is None and torch.is_autocast_enabled("cuda") and torch.is_grad_enabled():
                self.autocast = torch.get_autocast_dtype("cuda")
            self.recomputes = self.recomputes or in_backward()
            return super().call_module(call, module, args, kwargs)
        if self.tracing.fetching or (id(module) not in self.module_names and not self._discover(module)):
            return call(module, *args, **kwargs)  # a loss, a metric or a transform
        before, inputs = self.step, tree_leaves((args, kwargs))
        self._begin_if_new(inputs, is_training=module.training)
        if self.step and self.step is not before:
            arrays = (each for each in inputs if isinstance(each, Tensor | np.ndarray) and each.ndim)
            self.step.rows = next((hint(each.shape[0]) for each in arrays), 1)
        if self.step and self.step.trains and not (module.training or torch.is_grad_enabled()):
            self.step.evaluates_every = self.period or 1
        if self.step:
            self.step.input_elements += sum(hint(each.numel()) for each in inputs if isinstance(each, Tensor))
        if self.steps.count < 2 and self.step and self.step.fed and self.step is not before:
            size = sum(hint(each.numel()) * each.dtype.itemsize for each in inputs if isinstance(each, Tensor))
            self.tracing.host.queued = int(min(self.batches_queued, self.step.fed.feed.remaining)) * size
        for value in inputs:
            allocation = allocation_of(value) if isinstance(value, Tensor) and not value.requires_grad else None
            if allocation and allocation.category in (Category.OPTIMIZER, Category.OTHER) and not allocation.label:
                allocation.category = Category.INPUTS
        self.tracing.part(NativeCalls).clear()  # saving takes addresses too
        try:
            in_piece = functools.partial(self._call_in_piece, call) if self.runs_own_code else call
            with library_code.unheard():
                return super().call_module(in_piece, module, args, kwargs)
        finally:
            self._cut_at, self._returned_at = None, len(self.recorder.events)
            self._refuse_native_calls()

    def _call_in_piece(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.rehearsal.call_model(call, module, args, kwargs)

    def _where_made(self, inputs: list[Any]) -> int | None:
        """The first event since the last model, backward pass or update that made one of these inputs."""
        made = {id(allocation_of(each)) for each in inputs if isinstance(each, Tensor)}
        events = enumerate(self.recorder.events[self._returned_at :], self._returned_at)
        return next((at for at, (_, allocation) in events if allocation and id(allocation) in made), None)

    def _discover(self, module: nn.Module) -> bool:
        """Names the model that this module is part of, if it has weights on the GPU."""
        if not any(weight.is_cuda for weight in module.parameters()) and not hasattr(module, "_is_fsdp_managed_module"):
            return False
        while (owner := OWNERS.get(module)) and (whole := owner()) is not None:
            if not any(child is module for child in whole.children()):
                break
            module = whole
        # DDP and the like only wrap the user's model, and would put `module.` before every name.
        while len(module._modules) == 1 and (inner := wrapped_by(module)) is not None:
            self._wrappers.append(weakref.ref(module))
            module = inner
        others = {name: model for name, model in self.models.items() if model not in set(module.modules())}
        parts, kind = self.models.keys() - others.keys(), type(module).__name__
        name = (
            "model"
            if "model" not in others
            else next(each for each in (kind, *(f"{kind}{n}" for n in range(2, 999))) if each not in others)
        )
        self.built({**others, name: module})
        wrappers = self._living_wrappers()
        self.module_names.update(dict.fromkeys(map(id, wrappers), ""))
        weakref.finalize(module, self._forget, [id(each) for each in module.modules()])
        seen = seen_model(module, wrappers)
        parts |= {key for key, each in self.seen_models.items() if each.identities <= seen.identities}
        self.seen_models = {key: each for key, each in self.seen_models.items() if key not in parts} | {name: seen}
        self._label_weights()
        return True

    def _living_wrappers(self) -> list[nn.Module]:
        return [each for wrapper in self._wrappers if (each := wrapper()) is not None]

    def _count_trained(self) -> None:
        """Counts anew the trained weights of each model that had none.

        It may have been frozen when it was first called, as in an evaluation with its adapters off.
        """
        for name, seen in self.seen_models.items():
            if not seen.trained and (model := self.models.get(name)) is not None:
                self.seen_models[name] = seen._replace(trained=seen_model(model, self._living_wrappers()).trained)

    def _forget(self, identities: list[int]) -> None:
        """Drops the names of a dead model's modules, since a later module may get the `id` of one."""
        for identity in identities:
            self.module_names.pop(identity, None)

    def _begin_if_new(self, inputs: list[Any], *, is_training: bool) -> None:
        """Begins a step if this call of a model is the first on a new batch."""
        if self.tracing.decoding:
            return
        step, gradients = self.step, torch.is_grad_enabled()
        own = step.fed.feed if step and step.fed else None
        fetched = [feed for feed in self._fetched if feed.waiting and not feed.abandoned]
        if step is None or (
            fetched
            and (
                step.trains
                or not step.with_gradients
                or own not in fetched
                or not gradients
                or self._cut_at is not None
            )
        ):
            new = True
        elif own is None:
            # A model in evaluation mode may be run with gradients on, and then its input comes from no earlier call.
            evaluates = not gradients or not (is_training or any(getattr(each, "grad_fn", None) for each in inputs))
            new = step.trains or not step.with_gradients or (evaluates and self._cut_at is not None)
        elif own.waiting and step.trains and not step.updates:
            new, fetched = True, [own]  # the next batch of an accumulation
        else:
            # Once the loader is done with, what follows is no part of its last batch.
            new = own.ended and not own.waiting and (step.trains or gradients) and own.asked_after_last_step
        if new:
            if step and (made := self._where_made(inputs)) is not None:
                self._cut_at = made if self._cut_at is None else min(made, self._cut_at)
            self._begin(self._take(fetched, gradients), gradients)

    def _take(self, fetched: list[Feed], gradients: bool) -> Fed | None:
        """The batch of the step that begins. Of several loaders, the first that trains has its shapes followed."""
        training = [feed for feed in fetched if feed.loader.trains is not False]
        used = (
            training
            if gradients and training
            else [feed for feed in fetched if not feed.loader.trains][-1:] or fetched[-1:]
        )
        self._fetched = [feed for feed in fetched if feed not in used]
        used.sort(key=lambda feed: feed.loader.secondary)
        for feed in used[1:]:
            feed.loader.secondary = True
        taken = [self._next_waiting(feed) for feed in used]
        return taken[0] if taken else None

    def _next_waiting(self, feed: Feed) -> Fed:
        fed = feed.waiting.popleft()
        if self._accumulated == 0:
            feed.depth = len(feed.waiting) if feed.depth is None else feed.depth
            while len(feed.waiting) > feed.depth + 1:  # a step that takes several batches
                fed = feed.waiting.popleft()
        return fed

    def _begin(self, fed: Fed | None, gradients: bool) -> None:
        """Ends the running step, and begins the next with this batch."""
        self._garbage.collect(self.updates, recurs=self.updates > _SETTLED)
        cut = self._cut_at
        if self.step is None:
            cut = cut if fed and not self._weights_made_since(cut) else None
        elif cut is not None:
            cut = max(cut, self.rehearsal.pieces.last_event)
        ended = self.step or Step(0, self.recorder.events)
        self.rehearsal.finish_step(ended, cut)
        number, self._cut_at = self.recorder.begin(cut), None
        self._add(ended)
        self.enter(Phase.INPUTS)
        for allocation in made_in(self.recorder.events):  # whatever phase came before, so that steps are alike
            allocation.phase = allocation.phase if allocation.phase in OUTSIDE_STEPS else Phase.INPUTS
        self.step = Step(
            number, self.recorder.events, fed, gradients, accumulated=self._accumulated, period=self.period
        )
        self.period = 0
        self.rehearsal.begin_step(self.step, self.steps.count, self.steps.rehearsed)
        self.on_step()

    def _weights_made_since(self, start: int | None) -> bool:
        events = self.recorder.events[start or 0 :]
        return any(allocation is not None and allocation.category is Category.PARAMETERS for _, allocation in events)

    def finish(self) -> None:
        """Ends the last step, when the script has ended or is left where it stands."""
        ended = self.step or Step(0, self.recorder.events)
        self.rehearsal.finish_step(ended, None)
        self.recorder.begin()  # whatever is freed from now on is no part of the run
        self._add(ended)

    def _add(self, step: Step) -> None:
        """Counts a step that has ended, and charges the budget for it."""
        if step.trains and not self.optimizers:  # the script updates the weights by hand
            step.updates = 1
        if step.trains:
            self._batches_of_updates[step.accumulated + 1] += bool(step.updates)
            self._accumulated = 0 if step.updates else step.accumulated + 1
        if step.fed and not step.fed.feed.loader.trains:
            step.fed.feed.loader.trains = step.trains
        self.steps.add(step)
        dispatch = self.tracing.part(Dispatch)
        if step.number:
            operators = self.tracing.part(Precedents).follow(
                ("cost", step.number), dispatch.operators - self._operators
            )
            self._budget.charge(operators, is_traced=step.is_traced)
        self._operators = dispatch.operators
        dispatch.recipes.clear()
        self.recorder.forget_sites()

    def run_backward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a backward pass as a part of its step.

        It takes the arguments of `_engine_run_backward`: outputs, gradients, `keep_graph`, `create_graph`, inputs.
        """
        if not self.outside_models or self.rehearsal.pieces.is_in_call:
            return super().run_backward(run, args, kwargs)
        accumulates = kwargs.get("accumulate_grad")
        if accumulates:
            if self.step is None or (not self.seen_models and self.step.trains):  # a script with no module
                self._begin(self._take([feed for feed in self._fetched if feed.waiting], True), True)
            self._refuse_native_calls()
            if not self.steps.position:
                self._count_trained()

        def in_piece(*args: Any, **kwargs: Any) -> Any:
            is_plain = bool(accumulates) and not args[3] and not args[4]
            return self.rehearsal.pieces.backward(
                lambda: run(*args, **kwargs), args[0], keeps_graph=args[2], is_plain=is_plain
            )

        try:
            with library_code.unheard():
                return super().run_backward(in_piece, args, kwargs)
        finally:
            if self.step and (accumulates or not args[3] or torch._C._are_functorch_transforms_active()):
                self.framework = self.framework if self.steps.updates else running_framework()
                self.step.backward_passes, self._returned_at = self.step.backward_passes + 1, len(self.recorder.events)
                self.updates += not self.optimizers
                self._cut_at = self._cut_at if self._fetched else None
                self._refuse_native_calls()
                self.on_backward()

    def _label_gradients(self) -> None:
        if not self.rehearsal.pieces.was_hollow:  # those of a hollow piece have their labels from its template
            super()._label_gradients()

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.optimizers[type(optimizer).__name__] = None

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._refuse_native_calls()
        self.updates += 1
        if not self.rehearsal.pieces.was_hollow:
            for value in tree_leaves(list(optimizer.state.values())):
                if isinstance(value, Tensor) and (allocation := allocation_of(value)):
                    allocation.category = Category.OPTIMIZER
        if self.step:
            self.step.updates += 1
            self._returned_at = len(self.recorder.events)
            self._cut_at = None if self.step.fed is None else self._cut_at

    def _refuse_native_calls(self) -> None:
        if self.tracing.part(NativeCalls):
            raise failures.native_call(self.tracing.part(NativeCalls)[0])
