"""Learns phases, modules and categories from hooks, which serve our own loop and a user's script alike.

| What happens                               | The phase that starts |
|--------------------------------------------|-----------------------|
| A batch is fetched                         | inputs                |
| A model is called from outside any other   | forward               |
| That call returns                          | loss                  |
| Autograd starts to accumulate gradients    | backward              |
| It returns                                 | optimizer             |

A step with no backward pass is an evaluation.
"""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from oomcheck.cuda import engine
from oomcheck.guesses import Guess
from oomcheck.meta.backward import in_backward
from oomcheck.meta.recorder import made_in
from oomcheck.meta.state import Tracing, slot
from oomcheck.meta.storage import allocation_of, is_meta, local_part, storage_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values import reading
from oomcheck.meta.values.recipes import Origin, Scenario, define, made_up
from oomcheck.patching import wrap
from oomcheck.trace.labels import GRADIENT_OF, Category, Phase
from oomcheck.trace.lengths import spread_lengths
from oomcheck.trace.symbols import Suffix
from oomcheck.tracing.annotator import Annotator, SymbolValues, annotator
from oomcheck.tracing.layers.sharing import Layers
from oomcheck.tracing.patches import random_draws


def _fvcore() -> Any:
    """Imports `fvcore.nn`. That compiles TorchScript, so it waits until `torch.jit.script` is patched."""
    return import_module("fvcore.nn")


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The model inside a wrapper such as DDP's or `torch.compile`'s."""
    return module._modules.get("module", module._modules.get("_orig_mod"))


class Observer(Annotator):
    def __init__(self, tracing: Tracing) -> None:
        self.tracing, self.recorder = tracing, tracing.recorder
        self.models: MutableMapping[str, nn.Module] = weakref.WeakValueDictionary()
        """The job's models by name. They are held weakly, since a script may drop one."""
        self.module_names: dict[int, str] = {}
        self.parameters = self.trainable = 0
        self.module_parameters: dict[str, int] = {}
        self.repeated_blocks: list[str] = []
        self.scripted_bytes: Counter[tuple[str, int]] = Counter()
        """What each function that was meant for TorchScript allocates in each program."""
        self.layers = Layers(tracing, self.scripted_bytes)
        self.trained: set[str] = set()
        """The parameters that have had a gradient."""
        self._lazy = False
        self._first_node_of_loss = 0
        self._backward_in: set[int] = set()
        """The programs that hold a backward pass."""

    @contextmanager
    def fetching(self) -> Iterator[None]:
        self.enter(Phase.INPUTS)
        self.tracing.fetches += 1
        with self.tracing.making_batches():
            yield

    def call_module(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Runs a module's call under the module's name.

        An outermost call is the forward phase, and the loss follows.
        """
        name, running = self.module_names.get(id(module)), self.recorder.modules
        if name is None and id(wrapped_by(module)) in self.module_names:
            name = ""  # a wrapper such as DDP
        if name is None:
            return call(module, *args, **kwargs)
        outermost = len(running) == 1 and self.tracing.started and not in_backward()
        if outermost:
            if self.recorder.phase is Phase.LOSS:
                self.recorder.count_as_forward(self._first_node_of_loss)
            self.enter(Phase.FORWARD)
        running.append(name)
        try:
            return self.layers.call(call, module, args, kwargs)
        finally:
            running.pop()
            if outermost:
                self._first_node_of_loss = torch._C._autograd._get_sequence_nr()
                self.enter(Phase.LOSS)

    def run_backward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs autograd's engine as the backward phase, and labels the gradients that it leaves.

        `autograd.grad`, and a backward pass inside a model or inside another, stay in the phase that runs them.
        """
        if in_backward() or len(self.recorder.modules) > 1 or not kwargs.get("accumulate_grad"):
            return run(*args, **kwargs)
        self.enter(Phase.BACKWARD)
        self.had_backward(len(self.recorder.programs) - 1)
        start = len(self.recorder.events)
        try:
            return run(*args, **kwargs)
        finally:
            self._label_gradients()
            for allocation in made_in(self.recorder.events[start:]):  # such as FSDP's whole gradients under `no_sync`
                if allocation.freed_in is None and allocation.category is Category.ACTIVATIONS:
                    allocation.category = Category.GRADIENTS
            self.enter(Phase.OPTIMIZER)

    def had_backward(self, program: int) -> None:
        self._backward_in.add(program)

    def label_evaluations(self) -> None:
        """Gives the phase `evaluation` to every step that had no backward pass."""
        for index, events in enumerate(self.recorder.programs[1:], 1):
            for allocation in () if index in self._backward_in else made_in(events):
                allocation.phase = Phase.EVALUATION

    def enter(self, phase: Phase) -> None:
        if self._lazy and self.recorder.phase is Phase.FORWARD:
            self._count_weights()
            self._label_weights()
        if not self.tracing.started:
            self.tracing.started = True
            self._label_weights()
        self.recorder.enter(phase)

    def _label_gradients(self) -> None:
        for name, parameter in self._named("named_parameters"):
            if parameter.grad is not None:
                self.label(parameter.grad, Category.GRADIENTS, GRADIENT_OF + name)
                self.trained.add(name)

    def _named(self, method: str) -> Iterator[tuple[str, Any]]:
        for prefix, model in self.models.items():
            yield from getattr(model, method)(prefix="" if prefix == "model" else prefix)

    def _count_weights(self) -> None:
        """Counts the main model's parameters. Those of a lazy module have no shape until its first forward pass."""
        if "model" not in self.models:
            return
        every = list(self.models["model"].parameters())
        made = [parameter for parameter in every if not is_lazy(parameter)]
        self._lazy = len(made) < len(every)
        self.parameters = sum(map(whole_size, made))
        if not self._lazy:
            counts = {prefix: _fvcore().parameter_count(model) for prefix, model in self.models.items()}
            self.module_parameters = {
                path: counts[prefix].get(name, 0)
                for prefix, model in self.models.items()
                for name, _ in model.named_modules()
                if (path := name if prefix == "model" else f"{prefix}.{name}".rstrip("."))
            }
            self.module_parameters[""] = sum(each.get("", 0) for each in counts.values())
            for name, parameter in self._named("named_parameters"):  # fvcore counts a packed weight as it is stored
                if packed := whole_size(parameter) - parameter.numel():
                    for path in ("", *accumulate(name.split(".")[:-1], "{}.{}".format)):
                        self.module_parameters[path] += packed
        self.trainable = sum(parameter.numel() for parameter in made if parameter.requires_grad)

    def _label_weights(self) -> None:
        for name, tensor in (*self._named("named_parameters"), *self._named("named_buffers")):
            if is_lazy(tensor):
                continue
            self.label(tensor, Category.PARAMETERS, name)
            if allocation := allocation_of(tensor):
                allocation.site = allocation.site._replace(module=name.rpartition(".")[0])
            if isinstance(tensor, nn.Parameter) and is_meta(tensor):
                storage_of(local_part(tensor)).value = None

    def guess(self, guess: Guess) -> None:
        self.tracing.guess(guess)

    def worse_of_both(self, key: str) -> bool:
        return self.tracing.branch(key, True)

    def built(self, models: Mapping[str, nn.Module]) -> None:
        self.models, self.tracing.building = weakref.WeakValueDictionary(models), False
        modules = list(self._named("named_modules"))
        self.module_names = {id(module): name for name, module in modules}
        self.layers.find_stacks(modules)
        for model in models.values():
            random_draws.leave_masks_open(model)
        self._count_weights()
        self.repeated_blocks = _repeated_blocks(models["model"])

    def note(self, tensor: Tensor, sentence: str) -> Tensor:
        if allocation := allocation_of(tensor):
            allocation.request = allocation.request._replace(note=sentence)
        return tensor

    def label(self, tensor: Tensor, category: Category, name: str = "") -> None:
        allocation = allocation_of(tensor)
        if allocation and not allocation.label:
            allocation.category, allocation.label = category, name

    def stand_in(self, tensor: Tensor, most: int | None = None) -> Tensor:
        if tensor.is_floating_point():
            storage_of(tensor).value = None
            return tensor
        return made_up(tensor, most)

    @contextmanager
    def scripted(self, name: str) -> Iterator[None]:
        events, first_node = self.recorder.events, torch._C._autograd._get_sequence_nr()
        before = len(events)
        yield
        if torch._C._autograd._get_sequence_nr() > first_node:  # without autograd, it runs the same operators or fewer
            made = made_in(events[before:])
            self.scripted_bytes[name, len(self.recorder.programs)] += sum(hint(each.request.size) for each in made)

    def lengths(self, sizes: SymbolValues, dim: str) -> Tensor:
        def compute(scenario: Scenario) -> Tensor:
            return torch.tensor(spread_lengths(dict(scenario.shape), dim))

        symbols = frozenset({"batch", dim, Suffix.TOTAL.of(dim), Suffix.PADDED.of(dim)})
        return define(reading.on_cpu((sizes["batch"],), torch.int64), compute, symbols, Origin.LENGTHS)

    @contextmanager
    def section(self, operator: str, category: Category | None = None) -> Iterator[None]:
        recorder = self.recorder
        before = recorder.section, recorder.category
        recorder.section, recorder.category = operator, category or recorder.category
        try:
            yield
        finally:
            recorder.section, recorder.category = before


def _repeated_blocks(module: nn.Module) -> list[str]:
    """The outermost classes of which some module has several children that hold modules and weights of their own."""
    plain = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    blocks = [child for child in module.children() if next(child.children(), None) is not None]
    counts = Counter(type(each) for each in blocks if type(each) not in plain and any(True for _ in each.parameters()))
    names = ([type(each).__name__] if counts[type(each)] > 1 else _repeated_blocks(each) for each in blocks)
    return list(dict.fromkeys(name for some in names for name in some))


def _call_module(call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    observer = annotator()
    if slot.tracing is None or not isinstance(observer, Observer):
        return call(module, *args, **kwargs)
    return observer.call_module(call, module, args, kwargs)


def _run_backward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    observer = annotator()
    if not isinstance(observer, Observer):
        return run(*args, **kwargs)
    if not in_backward():
        observer.layers.is_plain_backward = bool(kwargs.get("accumulate_grad")) and not any(args[2:5])
    return observer.run_backward(functools.partial(engine.run_as_on_card, run), args, kwargs)


def install() -> None:
    # PyTorch's global module hooks would do, but they change what a module's call does and keeps alive.
    wrap(nn.Module, "_call_impl", _call_module)
    wrap(torch.autograd, "_engine_run_backward", _run_backward)
    _fvcore()


def whole_size(weight: Any) -> int:
    """A weight's true number of elements.

    FSDP1, ZeRO 3 and bitsandbytes each keep the true size beside a tensor that has another.
    """
    if hasattr(weight, "_numels"):
        return int(sum(weight._numels))
    if shape := getattr(getattr(weight, "quant_state", None), "shape", None):
        return math.prod(shape)
    return int(getattr(weight, "ds_numel", weight.numel()))
