"""Cuts the script's run into steps, and finds its models and optimizers, from the hooks that every script passes.

A step is one batch. It begins with the first call of a model on a new batch, and reaches back to where that batch was
fetched. The fetch alone is no boundary: the Trainer fetches all the batches of an update at once, and Accelerate one
ahead. Without a loader, each call of a model after a backward pass begins one.
"""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from oomcheck.meta.backward import in_backward
from oomcheck.meta.recorder import made_in
from oomcheck.meta.state import Tracing
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.script.feeds import Fed, Feed
from oomcheck.script.frameworks import framework_on_stack
from oomcheck.script.loops import Loop, Stream
from oomcheck.script.pacing import Pacer
from oomcheck.script.timeline import TracedStep
from oomcheck.trace.labels import Category, Phase
from oomcheck.tracing import failures
from oomcheck.tracing.observer import Observer, allocation_of, wrapped_by

OWNERS: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = weakref.WeakKeyDictionary()
"""The module that each was first made a part of."""


class ScriptObserver(Observer):
    def __init__(
        self, tracing: Tracing, stop: Callable[[], NoReturn], *, skips_evaluation: bool, survey_seconds: float
    ) -> None:
        super().__init__(tracing)
        self.pacer = Pacer(tracing, stop, skips_evaluation=skips_evaluation, survey_seconds=survey_seconds)
        self.pacer.loops.on_iteration = self._iteration_starts
        self.step: TracedStep | None = None
        self.on_step: Callable[[int], None] = lambda count: None
        self.optimizers: dict[str, None] = {}
        self.framework = ""
        self.autocast: torch.dtype | None = None
        self._feeds: list[Feed] = []
        self._fetched: list[Feed] = []
        """Those that were asked for a batch since the step began."""
        self._cut_at: int | None = None
        """Where among the step's events the next one would begin."""
        self._guards_seen = self._phase = self._returned_at = 0
        self._wrappers: list[nn.Module] = []
        self._thread = threading.current_thread()

    @property
    def outside_models(self) -> bool:
        return len(self.recorder.modules) == 1 and not in_backward()

    def epoch_starts(self, feed: Feed) -> None:
        self._feeds = [each for each in self._feeds if not each.abandoned and (each.waiting or not each.ended)]
        self._feeds.append(feed)
        self.pacer.epoch_starts(feed)

    @contextlib.contextmanager
    def fetching_from(self, feed: Feed) -> Iterator[None]:
        feed.asked_after_last_step = not feed.waiting and feed.remaining <= 0
        if feed not in self._fetched:
            self._fetched.append(feed)
        if threading.current_thread() is not self._thread:  # a prefetcher, whose timing says nothing of the steps
            yield
            return
        if feed.remaining > 0 and self._cut_at is None:
            self._mark_cut()
        started, phase = self.tracing.started, self.recorder.phase
        with self.fetching():
            yield
        if not started:  # it may only be a look at the first batch, with the model yet to be built
            self.tracing.started = False
            self.recorder.enter(phase)

    def _mark_cut(self) -> None:
        self._cut_at = len(self.recorder.events)
        self._take_hits()

    def _take_hits(self) -> None:
        """The periodic tests that have come up so far belong to the present step."""
        counters = self.pacer.counters
        if self.step:
            self.step.hits |= counters.hits
        counters.hits = set()

    def _iteration_starts(self, loop: Loop) -> None:
        own_batches = self.step is not None and self.step.fed is None
        if isinstance(loop, Stream):
            had_step, loop.step_at_start = loop.index > 0 and loop.step_at_start is not self.step, self.step
            loop.feeds_steps |= had_step and own_batches
            own_batches &= had_step
        if self._cut_at is None and own_batches and loop.remaining > 0:
            self._mark_cut()

    def call_module(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self.outside_models:
            if self.autocast is None and torch.is_autocast_enabled("cuda") and torch.is_grad_enabled():
                self.autocast = torch.get_autocast_dtype("cuda")
            return super().call_module(call, module, args, kwargs)
        if self.tracing.fetching or (id(module) not in self.tracing.module_names and not self._discover(module)):
            return call(module, *args, **kwargs)  # a loss, a metric or a transform
        before, inputs = self.step, tree_leaves((args, kwargs))
        self._begin_if_new(inputs)
        if self.step and self.step is not before:
            self.step.rows = next(
                (hint(each.shape[0]) for each in inputs if isinstance(each, Tensor) and each.dim()), 1
            )
        for value in inputs:
            allocation = allocation_of(value) if isinstance(value, Tensor) and not value.requires_grad else None
            if allocation and allocation.category in (Category.OPTIMIZER, Category.OTHER) and not allocation.label:
                allocation.category = Category.INPUTS
        self.tracing.native_calls.clear()  # saving takes addresses too
        try:
            return super().call_module(call, module, args, kwargs)
        finally:
            self._cut_at, self._returned_at = None, len(self.recorder.events)
            self._refuse_native_calls()

    def _where_made(self, inputs: list[Any]) -> int | None:
        """The first event since the last model, backward pass or update that made one of these inputs."""
        made = {id(allocation_of(each)) for each in inputs if isinstance(each, Tensor)}
        events = enumerate(self.recorder.events[self._returned_at :], self._returned_at)
        return next((at for at, (_, allocation) in events if allocation and id(allocation) in made), None)

    def _discover(self, module: nn.Module) -> bool:
        """Names the model that this module is part of, if it has weights on the GPU."""
        if not any(weight.is_cuda for weight in module.parameters()) and not hasattr(module, "_is_fsdp_managed_module"):
            return False
        while (owner := OWNERS.get(module)) and (whole := owner()) is not None and module in whole.children():
            module = whole
        # DDP and the like only wrap the user's model, and would put `module.` before every name.
        while len(module._modules) == 1 and (inner := wrapped_by(module)) is not None:
            self._wrappers.append(module)
            module = inner
        others = {name: model for name, model in self.models.items() if model not in set(module.modules())}
        kind = type(module).__name__
        name = (
            "model"
            if "model" not in others
            else next(each for each in (kind, *(f"{kind}{n}" for n in range(2, 999))) if each not in others)
        )
        self.built({**others, name: module})
        self.tracing.module_names.update({id(wrapper): "" for wrapper in self._wrappers})
        self._label_weights()
        return True

    def _begin_if_new(self, inputs: list[Any]) -> None:
        if self.tracing.decoding:
            return
        step, gradients = self.step, torch.is_grad_enabled()
        fetched = [feed for feed in self._fetched if feed.waiting and not feed.abandoned]
        if step is None or (
            fetched
            and (
                step.backward
                or not step.with_gradients
                or step.feed not in fetched
                or not gradients
                or self._cut_at is not None
            )
        ):
            new = True
        elif step.feed is None:
            new = step.backward or not step.with_gradients or (not gradients and self._cut_at is not None)
        elif step.feed.waiting and step.backward and not step.updates:
            new, fetched = True, [step.feed]  # the next batch of an accumulation
        else:
            # Once the loader is done with, what follows is no part of its last batch.
            new = (
                step.feed.ended
                and not step.feed.waiting
                and (step.backward or gradients)
                and step.feed.asked_after_last_step
            )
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
        if self._phase == 0:
            feed.depth = len(feed.waiting) if feed.depth is None else feed.depth
            while len(feed.waiting) > feed.depth + 1:  # a step that takes several batches
                fed = feed.waiting.popleft()._replace(skip=fed.skip) if fed.skip else feed.waiting.popleft()
        return fed

    def _begin(self, fed: Fed | None, gradients: bool) -> None:
        gc.collect(0)
        self.finish_step()
        if self.step is None:
            self._cut_at = self._cut_at if fed and not self._weights_made_since(self._cut_at) else None
        program = self.recorder.begin(self._cut_at)
        self._cut_at = None
        if self.step and not self.step.backward:  # now, since the phase is part of the name that steps are compared by
            for allocation in made_in(self.step.events):
                allocation.phase = Phase.EVALUATION
        self.enter(Phase.INPUTS)
        for allocation in made_in(self.recorder.events):  # whatever phase came before, so that steps are alike
            allocation.phase = Phase.INPUTS
        self.step = TracedStep(program, self.recorder.events, fed, 0, gradients, phase=self._phase)
        self.pacer.step_starts(self.step)
        self.on_step(program)

    def _weights_made_since(self, start: int | None) -> bool:
        events = self.recorder.events[start or 0 :]
        return any(allocation is not None and allocation.category is Category.PARAMETERS for _, allocation in events)

    def finish_step(self) -> None:
        step, guards = self.step, list(self.tracing.algebra.guards)
        if step is None:
            return
        if self._cut_at is None:
            self._take_hits()
        step.guards, self._guards_seen = guards[self._guards_seen :], len(guards)
        step.reads_content, self.tracing.read_data = self.tracing.read_data, False
        if step.backward and not self.optimizers:  # the script updates the weights by hand
            step.updates = 1
        if step.backward:
            self._phase = 0 if step.updates else step.phase + 1
        if step.feed and not step.feed.loader.trains:
            step.feed.loader.trains = step.backward

    def run_backward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outermost = self.outside_models
        if outermost and kwargs.get("accumulate_grad"):
            if self.step is None or (not self.models and self.step.backward):  # a script with no module
                self._begin(self._take([feed for feed in self._fetched if feed.waiting], True), True)
            self._refuse_native_calls()
        try:
            return super().run_backward(run, args, kwargs)
        finally:
            if outermost and self.step and (kwargs.get("accumulate_grad") or not args[3]):
                self.framework = self.framework if self.pacer.updates else framework_on_stack()
                self.step.backward, self._returned_at = True, len(self.recorder.events)
                self.step.backward_passes += 1
                self.had_backward(self.step.program)
                self._cut_at = self._cut_at if self._fetched else None
                self._refuse_native_calls()

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.optimizers[type(optimizer).__name__] = None

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._refuse_native_calls()
        for value in tree_leaves(list(optimizer.state.values())):
            if isinstance(value, Tensor) and (allocation := allocation_of(value)):
                allocation.category = Category.OPTIMIZER
        if self.step:
            self.step.updates += 1
            self._returned_at = len(self.recorder.events)
            self._cut_at = None if self.step.fed is None else self._cut_at

    def _refuse_native_calls(self) -> None:
        if self.tracing.native_calls:
            raise failures.native_call(self.tracing.native_calls[0])
