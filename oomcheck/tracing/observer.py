"""The tracer as the place where a job runs: it follows phases and modules, and names what it finds."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from oomcheck.meta.recorder import RecordedAllocation
from oomcheck.meta.state import Tracing, slot
from oomcheck.meta.storage import is_meta, local_part, storage_of
from oomcheck.meta.values import reading
from oomcheck.meta.values.recipes import Origin, Scenario, define
from oomcheck.standins.annotator import Annotator, SymbolValues
from oomcheck.trace.lengths import spread_lengths
from oomcheck.tracing.patches import random_draws


def _allocation(tensor: Tensor) -> RecordedAllocation | None:
    held = storage_of(local_part(tensor)).allocation if is_meta(tensor) else None
    return held and held.actual


class Observer(Annotator):
    def __init__(self, tracing: Tracing) -> None:
        self.tracing, self.recorder = tracing, tracing.recorder
        self.models: dict[str, nn.Module] = {}
        self._lazy = False

    def enter(self, phase: str) -> None:
        if self._lazy and self.recorder.phase == "forward":
            self._count_weights()
            self._label_weights()
        if self.recorder.phase == "setup":
            self._label_weights()
        if self.recorder.phase == "backward":
            for name, parameter in self._named("named_parameters"):
                if parameter.grad is not None:
                    self.label(parameter.grad, "gradients", f"gradient of {name}")
        self.recorder.enter(phase)

    def _named(self, method: str) -> Iterator[tuple[str, Any]]:
        for prefix, model in self.models.items():
            yield from getattr(model, method)(prefix="" if prefix == "model" else prefix)

    def _count_weights(self) -> None:
        """Those of a lazy module have no shape until its first forward pass."""
        every = list(self.models["model"].parameters())
        made = [parameter for parameter in every if not is_lazy(parameter)]
        self._lazy = len(made) < len(every)
        self.parameters = sum(parameter.numel() for parameter in made)
        self.trainable = sum(parameter.numel() for parameter in made if parameter.requires_grad)

    def _label_weights(self) -> None:
        for name, tensor in (*self._named("named_parameters"), *self._named("named_buffers")):
            if is_lazy(tensor):
                continue
            self.label(tensor, "parameters", name)
            if allocation := _allocation(tensor):
                allocation.site = allocation.site._replace(module=name.rpartition(".")[0])
            if isinstance(tensor, nn.Parameter) and is_meta(tensor):
                storage_of(local_part(tensor)).value = None

    def assume(self, sentence: str) -> None:
        self.tracing.assume(sentence)

    def doubt(self, sentence: str) -> None:
        self.tracing.doubts[sentence] = None

    def built(self, models: Mapping[str, nn.Module]) -> None:
        self.models, self.tracing.building = dict(models), False
        self.tracing.module_names = {id(module): name for name, module in self._named("named_modules")}
        for model in models.values():
            random_draws.leave_masks_open(model)
        self._count_weights()
        self.repeated_blocks = _repeated_blocks(models["model"])

    def note(self, tensor: Tensor, sentence: str) -> Tensor:
        if allocation := _allocation(tensor):
            allocation.request = allocation.request._replace(note=sentence)
        return tensor

    def label(self, tensor: Tensor, category: str, name: str = "") -> None:
        allocation = _allocation(tensor)
        if allocation and not allocation.label:
            allocation.category, allocation.label = category, name

    def stand_in(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            storage_of(tensor).value = None
            return tensor
        return define(tensor, lambda _: torch.ones(()), frozenset(), Origin.STAND_IN)

    def lengths(self, sizes: SymbolValues, dim: str) -> Tensor:
        def compute(scenario: Scenario) -> Tensor:
            return torch.tensor(spread_lengths(dict(scenario.shape), dim))

        symbols = frozenset({"batch", dim, f"{dim}.total", f"{dim}.padded"})
        return define(reading.on_cpu((sizes["batch"],), torch.int64), compute, symbols, Origin.LENGTHS)

    @contextmanager
    def section(self, operator: str, category: str = "") -> Iterator[None]:
        recorder = self.recorder
        before = recorder.section, recorder.category
        recorder.section, recorder.category = operator, category or recorder.category
        try:
            yield
        finally:
            recorder.section, recorder.category = before


def _repeated_blocks(model: nn.Module) -> list[str]:
    """Classes of which some module has several children that hold modules and weights of their own."""
    found: dict[str, None] = {}
    for module in model.modules():
        blocks = [child for child in module.children() if next(child.children(), None) is not None]
        plain = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
        counts = Counter(
            type(child) for child in blocks if type(child) not in plain and any(True for _ in child.parameters())
        )
        found.update({kind.__name__: None for kind, count in counts.items() if count > 1})
    return list(found)


def install() -> None:
    call = nn.Module._call_impl

    def tracked(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        name = slot.tracing.module_names.get(id(module)) if slot.tracing else None
        if name is None or slot.tracing is None:
            return call(module, *args, **kwargs)
        running = slot.tracing.recorder.modules
        running.append(name)
        try:
            return call(module, *args, **kwargs)
        finally:
            running.pop()

    nn.Module._call_impl = tracked  # type: ignore[method-assign, assignment]
