"""One run of a job under the tracer, from set-up to its steady state."""

import gc
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from oomcheck.config.settings import Settings
from oomcheck.cuda import blas
from oomcheck.errors import OomcheckError
from oomcheck.gpus.gpu import Gpu
from oomcheck.job.loop import Job
from oomcheck.meta.call_sites import is_deliberate
from oomcheck.meta.layouts import numel
from oomcheck.meta.recorder import Recorder
from oomcheck.meta.state import Tracing, slot
from oomcheck.meta.storage import Device, Request, Storage
from oomcheck.meta.symbolic.algebra import Algebra, NodeTable
from oomcheck.meta.symbolic.sym_nodes import Integer
from oomcheck.standins import extensions
from oomcheck.standins.annotator import SymbolValues, annotated_by
from oomcheck.trace.format import Shape, Trace
from oomcheck.tracing import assemble, failures
from oomcheck.tracing.dispatch.mode import MemoryMode
from oomcheck.tracing.observer import Observer
from oomcheck.tracing.patches import random_draws

_MOST_CYCLES = 4
_LIBRARIES = ("torch", "torchvision", "transformers", "peft", "timm", "diffusers")


class Choices(NamedTuple):
    symbolic: bool
    literal_counts: bool = False
    flipped: frozenset[str] = frozenset()
    plain_totals: bool = False
    """Whether the sums of lengths are pinned too."""


class Pass(NamedTuple):
    trace: Trace
    choices: Choices
    peak_and_total_bytes: tuple[int, int]
    branches: list[str]


class Refused(Exception):
    """The job's own check raised, after a branch on an unknown value at this line."""

    def __init__(self, line: str) -> None:
        super().__init__(line)
        self.line = line


class Cycles(NamedTuple):
    updates: int
    first: int
    last: int
    """The first and last program of the last cycle."""
    growing: Counter[str]
    job: Job
    """Held so that nothing of it is freed before the trace is written."""


def _cycle(job: Job, sizes: SymbolValues, tracing: Tracing, number: int) -> None:
    accumulation = job.training.gradient_accumulation
    for kind in ("first", "middle", "update") if accumulation > 1 else ("update",):
        tracing.recorder.begin(f"{number}.{kind}")
        random_draws.seed()
        job.step(sizes, update=kind == "update")
        gc.collect(0)
        if tracing.native_calls:
            raise failures.native_call(tracing.native_calls[0])


def _evaluate(job: Job, sizes: SymbolValues, tracing: Tracing) -> None:
    """Kept outputs are joined anew for each batch, so their size follows the symbols `kept.*`."""
    algebra, recorder = tracing.algebra, tracing.recorder
    names = {"batch": "rows", **{name: name for name in job.settings.dims}}
    wider = {name: algebra.symbol(f"kept.{kept}", tracing.shape[name]) for name, kept in names.items()}
    kept: dict[str, Any] = {}

    def keep(name: str, tensor: Tensor) -> None:
        if name not in kept:
            kept[name] = tensor
            return
        shape = [algebra.substitute(size.node, wider).value if type(size) is SymInt else size for size in tensor.shape]
        if type(tensor.shape[0]) is not SymInt:
            shape[0] = tensor.shape[0] * wider["batch"].value // tracing.shape["batch"]
        recorder.operator = "cat"
        allocation = recorder.allocate(
            Request(numel(shape) * tensor.dtype.itemsize, tuple(shape), tensor.dtype, "other")
        )
        kept[name] = Storage(recorder, allocation, Device.GPU)

    def keep_labelled(name: str, tensor: Tensor) -> None:
        keep(name, tensor)
        holder = kept[name] if isinstance(kept[name], Storage) else getattr(tensor.untyped_storage(), "buffer", None)
        if holder is not None and holder.allocation is not None:
            holder.allocation.actual.label = f"{name} kept for metrics"

    recorder.begin("evaluation.first")
    with job.evaluating():
        job.evaluate(sizes, keep_labelled)
        recorder.begin("evaluation.next")
        job.evaluate(sizes, keep_labelled)
        recorder.begin("evaluation.end")
        kept.clear()


def run_job(settings: Settings, sizes: SymbolValues, tracer: Observer) -> Cycles:
    """Traces optimizer updates until one leaves behind just what it found, or until it is clear that none will."""
    job = Job(settings)
    extensions.apply_declarations()
    recorder = tracer.recorder
    least = 3 if settings.distributed and settings.distributed.strategy == "ddp" else 2
    gc.collect(0)
    for number in range(_MOST_CYCLES):
        first = len(recorder.programs)
        _cycle(job, sizes, tracer.tracing, number)
        balance = assemble.left_behind(recorder, first)
        if number + 1 >= least and not balance:
            break
    last = len(recorder.programs) - 1
    if settings.evaluation:
        _evaluate(job, sizes, tracer.tracing)
    return Cycles(number + 1, first, last, +balance, job)


def _sizes(algebra: Algebra, shape: Shape, choices: Choices) -> dict[str, Any]:
    """A size of 1 broadcasts and has no stride of its own, so it is always pinned."""
    sizes = {}
    for name, value in shape.items():
        symbol = algebra.symbol(name, value)
        if "." in name and not choices.plain_totals:
            sizes[name] = symbol.value
        elif not choices.symbolic or value < 2:
            sizes[name] = symbol.int_()
        else:
            sizes[name] = symbol.value
            bool(symbol.value >= 2)
    return sizes


def _pinned(algebra: Algebra, shape: Shape) -> list[str]:
    """The symbols that cannot move a little either way, not even by a step that keeps them aligned."""

    def holds(name: str, value: int) -> bool:
        moved = {**shape, name: value}
        guards = (
            item for item in algebra.guards.items() if name in item[0].symbols and item[0].symbols <= shape.keys()
        )
        return all(bool(condition.evaluate(moved)) == truth for condition, truth in guards)

    def free(name: str) -> bool:
        value = shape[name]
        return any(
            holds(name, other) for other in (value + 1, value - 1, value + 64, value - 64, 2 * value) if other > 1
        )

    return [name for name, value in shape.items() if value > 1 and not name.endswith(".padded") and not free(name)]


def _write(tracing: Tracing, tracer: Observer, cycles: Cycles | None) -> Trace:
    table = NodeTable()
    assembler = assemble.Assembler(tracing.recorder, table)
    written = assembler.programs()
    guards = [
        table.index(condition) if truth else table.node("not", table.index(condition))
        for condition, truth in tracing.algebra.guards.items()
    ]
    growth = assembler.growth(cycles.first, cycles.last, cycles.growing.elements()) if cycles else []
    guessed = [
        f"The code {where} takes a size from values that cannot be known; 1 was used."
        for where in sorted(table.guesses)
    ]
    return Trace(
        nodes=table.nodes,
        guards=guards,
        example=dict(tracing.shape),
        pinned=_pinned(tracing.algebra, tracing.shape),
        programs=written,
        cycles=cycles.updates if cycles else 0,
        growth=growth,
        assumptions=list(tracing.assumptions),
        doubts=[*tracing.doubts, *guessed],
        parameters=tracer.parameters,
        trainable_parameters=tracer.trainable,
        repeated_blocks=tracer.repeated_blocks,
        versions={name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules},
    )


def run_pass(job: Callable[[SymbolValues, Observer], Cycles | None], gpu: Gpu, shape: Shape, choices: Choices) -> Pass:
    algebra, recorder = Algebra(Integer), Recorder(blas.workspaces)
    tracing = Tracing(gpu, dict(shape), algebra, recorder, recorder, choices.flipped, choices.literal_counts)
    tracer = Observer(tracing)
    slot.tracing = tracing
    random_draws.seed()
    try:
        with annotated_by(tracer), MemoryMode(tracing), torch.enable_grad():
            cycles = job(_sizes(algebra, shape, choices), tracer)
            return Pass(
                _write(tracing, tracer, cycles),
                choices,
                assemble.peak_and_total_bytes(recorder),
                list(tracing.branches),
            )
    except (Exception, SystemExit) as error:
        if tracing.branches and not isinstance(error, OomcheckError) and is_deliberate(error):
            raise Refused(next(reversed(tracing.branches))) from error
        raise
    finally:
        slot.tracing = None
