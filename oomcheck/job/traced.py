"""Runs the loop that a config describes under the tracer, from set-up to its steady state."""

import functools
import gc
from typing import Any

from torch import SymInt, Tensor

from oomcheck.config import arithmetic
from oomcheck.config.references import import_file
from oomcheck.config.settings import Settings
from oomcheck.forks import Isolation
from oomcheck.gpus.gpu import Gpu
from oomcheck.job.loop import Job
from oomcheck.meta.layouts import numel
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import Device, Request, Storage
from oomcheck.standins import extensions
from oomcheck.standins.annotator import SymbolValues
from oomcheck.trace.format import Trace
from oomcheck.trace.labels import Category
from oomcheck.trace.schedule import TRAINING_KINDS, Step, StepKind, When
from oomcheck.trace.symbols import KEPT_ROWS, Shape, kept_length
from oomcheck.tracing import assemble, failures, tracer
from oomcheck.tracing.compiler import entry
from oomcheck.tracing.observer import Observer
from oomcheck.tracing.patches import random_draws
from oomcheck.tracing.single_pass import Progression, run_pass

_MOST_UPDATES = 4


def trace_job(
    settings: Settings, gpu: Gpu, shape: Shape, isolation: Isolation | None = None, *, symbolic: bool = True
) -> Trace:
    """Raises InputError or TraceError."""
    isolation = isolation or Isolation()
    untested = tracer.prepare(gpu)
    if not settings.extensions:  # a declaration must be in place before a library imports what it replaces
        isolation.preload(*_needed(settings))
    one_pass = functools.partial(run_pass, functools.partial(_run, settings, isolation), gpu, shape)
    trace = tracer.best_trace(lambda choices: isolation.run(lambda: one_pass(choices)), symbolic=symbolic)
    trace.assumptions.extend(untested)
    return trace


def _needed(settings: Settings) -> tuple[list[str], list[str]]:
    """The libraries' modules and the user's files that the job is sure to import."""
    specs = [settings.model, *settings.models.values()]
    modules = ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"] * any(
        spec.huggingface for spec in specs
    )
    modules += ["peft"] * (settings.model.lora is not None)
    modules += ["torch.distributed.fsdp"] * bool(
        settings.distributed and settings.distributed.strategy in ("fsdp", "fsdp1")
    )
    sources = [spec.factory.rpartition(":")[0] for spec in specs if spec.factory]
    files = [source for source in sources if source.endswith(".py")]
    return [*modules, *(source for source in sources if source not in files)], files


def _run(settings: Settings, isolation: Isolation, sizes: SymbolValues, observer: Observer) -> Progression:
    """Runs updates until one leaves behind just what it found, or until it is clear that none will."""
    tracing = observer.tracing
    tracing.bounds = {line: arithmetic.evaluate(bound, sizes) for line, bound in settings.bounds.items()}
    tracing.draws_shape_batches = True
    entry.expect(settings, isolation.report)
    for file in settings.extensions:
        import_file(file)
    extensions.apply_declarations()
    job = Job(settings)
    extensions.apply_declarations()
    recorder, schedule = observer.recorder, [Step(StepKind.SETUP, 0)]
    # DDP rebuilds its buckets in the second update.
    least = 3 if settings.distributed and settings.distributed.strategy == "ddp" else 2
    gc.collect(0)
    sides = [*tracing.other_sides, tracing.flipped]
    least += len(tracing.other_sides)
    for number in range(_MOST_UPDATES + len(tracing.other_sides)):
        tracing.flipped = sides[min(number, len(sides) - 1)]
        first = len(recorder.programs)
        schedule += _update(job, sizes, observer.tracing, When(number))
        balance = assemble.left_behind(recorder, first)
        if number + 1 >= least and not balance:
            break
    repeating = range(first, len(recorder.programs))
    if settings.evaluation:
        schedule += _evaluate(job, sizes, observer.tracing)
    return Progression(schedule, repeating, list(balance.elements()), job)


def _update(job: Job, sizes: SymbolValues, tracing: Tracing, when: When) -> list[Step]:
    """One batch of each kind that an update has. The middle one stands for any number of them."""
    steps = []
    for kind in TRAINING_KINDS if job.training.gradient_accumulation > 1 else (StepKind.UPDATE,):
        steps.append(Step(kind, tracing.recorder.begin(), when))
        random_draws.seed()
        job.step(sizes, update=kind is StepKind.UPDATE)
        gc.collect(0)
        if tracing.native_calls:
            raise failures.native_call(tracing.native_calls[0])
    return steps


def _evaluate(job: Job, sizes: SymbolValues, tracing: Tracing) -> list[Step]:
    """Two batches. Kept outputs are joined anew for each, so their size follows the symbols for what is kept."""
    algebra, recorder = tracing.algebra, tracing.recorder
    names = {"batch": KEPT_ROWS, **{name: kept_length(name) for name in job.settings.dims}}
    wider = {name: algebra.symbol(kept, tracing.shape[name]) for name, kept in names.items()}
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
            Request(numel(shape) * tensor.dtype.itemsize, tuple(shape), tensor.dtype, Category.OTHER)
        )
        kept[name] = Storage(recorder, allocation, Device.GPU)

    def keep_labelled(name: str, tensor: Tensor) -> None:
        keep(name, tensor)
        holder = kept[name] if isinstance(kept[name], Storage) else getattr(tensor.untyped_storage(), "buffer", None)
        if holder is not None and holder.allocation is not None:
            holder.allocation.actual.label = f"{name} kept for metrics"

    steps = []
    with job.evaluating():
        for kind in (StepKind.FIRST_EVALUATION, StepKind.NEXT_EVALUATION):
            steps.append(Step(kind, recorder.begin()))
            job.evaluate(sizes, keep_labelled)
        steps.append(Step(StepKind.END_OF_EVALUATION, recorder.begin()))
        kept.clear()
    return steps
