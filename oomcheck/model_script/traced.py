"""Traces a config's set-up, its first updates and its evaluation, at one symbolic shape."""

import functools
import gc
from collections.abc import Callable
from typing import Any

from torch import SymInt, Tensor

from oomcheck.config import arithmetic
from oomcheck.config.settings import Settings
from oomcheck.forks import CAN_FORK, Isolation
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import doubt
from oomcheck.integrations import extensions, install
from oomcheck.meta.layouts import numel
from oomcheck.meta.ledger import Request
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import Device, Storage
from oomcheck.model_script import kept_tables, libraries
from oomcheck.model_script.loop import ModelJob
from oomcheck.model_script.updates import Updates
from oomcheck.trace.format import Branches, Trace
from oomcheck.trace.labels import Category
from oomcheck.trace.schedule import ScheduledStep, StepKind
from oomcheck.trace.symbols import KEPT_ROWS, Shape, kept_length
from oomcheck.tracing import tracer
from oomcheck.tracing.annotator import SymbolValues
from oomcheck.tracing.compiler import entry
from oomcheck.tracing.layers.patterns import Unlike
from oomcheck.tracing.long_loops.passes import lengthen_at_shape, with_short_loops
from oomcheck.tracing.observer import Observer
from oomcheck.tracing.single_pass import Choices, FailedPass, Pass, Progression, run_pass


def trace_job(
    settings: Settings,
    gpu: Gpu,
    shape: Shape,
    isolation: Isolation | None = None,
    *,
    symbolic: bool = True,
    known: Branches | None = None,
) -> Trace:
    """Traces the config's job at this shape. Raises InputError or TraceError."""
    isolation = isolation or Isolation()
    install.for_tracing()
    untested = tracer.release_warnings(gpu)
    preload(settings, isolation)

    def trace_with(real: list[str]) -> Trace:
        shares_layers = settings.hollow_calls

        def whole(choices: Choices) -> Pass | FailedPass:
            nonlocal shares_layers
            job = functools.partial(_run, settings, real, isolation, shares_layers)
            done = isolation.run(lambda: run_pass(job, gpu, shape, choices))
            if isinstance(done, FailedPass) and done.shared_layers:
                shares_layers = False
                return whole(choices)
            return done

        run = whole if settings.rehearse == "all" else with_short_loops(whole, lengthen_at_shape)
        return tracer.best_trace(run, symbolic=symbolic, known=known)

    trace = libraries.real_or_by_rules(settings, trace_with)
    trace.guesses.extend(untested)
    return trace


def preload(settings: Settings, isolation: Isolation) -> None:
    """Names the libraries' modules and the user's files that the job is sure to import."""
    if settings.extensions:  # a declaration must be in place before a library imports what it replaces
        return
    specs = [settings.model, *settings.models.values()]
    modules: list[str] = []
    if any(spec.huggingface for spec in specs):
        modules += ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"]
    if settings.model.lora is not None:
        modules.append("peft")
    if settings.distributed and settings.distributed.strategy in ("fsdp", "fsdp1"):
        modules.append("torch.distributed.fsdp")
    sources = [spec.factory.rpartition(":")[0] for spec in specs if spec.factory]
    files = [source for source in sources if source.endswith(".py")]
    isolation.preload([*modules, *(source for source in sources if source not in files)], files)


def _run(
    settings: Settings,
    real: list[str],
    isolation: Isolation,
    shares_layers: bool,
    sizes: SymbolValues,
    observer: Observer,
) -> Progression:
    tracing, observer.layers.may_be_hollow = observer.tracing, shares_layers
    tracing.unknowns.least_sizes = settings.least_sizes
    tracing.unknowns.bounds = {line: arithmetic.evaluate(bound, sizes) for line, bound in settings.bounds.items()}
    tracing.unknowns.draws_shape_batches = True
    entry.expect(settings, isolation.report, at_one_shape=True)
    extensions.load(settings.extensions)
    job = ModelJob(settings, real)
    extensions.apply_declarations()
    gc.collect(0)
    progression = _follow(Updates(job, sizes, tracing))
    if observer.layers.is_contradicted:  # the job has caught the error
        raise Unlike
    return progression


def _follow(updates: Updates) -> Progression:
    """Runs the first updates and an evaluation, and gives their schedule and whether the job is steady."""
    job, tracing, settings = updates.job, updates.tracing, updates.job.settings
    flipped = tracing.unknowns.flipped
    for side in tracing.unknowns.other_sides:
        tracing.unknowns.flipped = side
        updates.run()
    tracing.unknowns.flipped = flipped
    # DDP rebuilds its buckets in the second update.
    is_steady = updates.settle(3 if settings.distributed and settings.distributed.strategy == "ddp" else 2)
    schedule = [ScheduledStep(StepKind.SETUP, 0), *(step for update in updates.done for step in update.steps)]
    evaluate = functools.partial(_evaluate, job, tracing) if settings.evaluation else None
    if evaluate:
        schedule += evaluate(lambda: updates.sizes)
        is_steady &= not updates.has_changed_state()
    if not (is_steady or CAN_FORK):
        what = "The job changes from step to step, and this system cannot fork to rehearse it."
        tracing.guess(doubt(what, "Use Linux, macOS or WSL 2."))
    renewal = kept_tables.renewal(updates, varying_dims(settings), evaluate) if is_steady else None
    return Progression(schedule, renewal, is_steady or not CAN_FORK, job)


def varying_dims(settings: Settings) -> list[str]:
    in_evaluation = settings.evaluation.dims if settings.evaluation else {}
    return [name for name, dim in settings.dims.items() if not isinstance(dim, int) or name in in_evaluation]


def _evaluate(job: ModelJob, tracing: Tracing, next_sizes: Callable[[], SymbolValues]) -> list[ScheduledStep]:
    """Traces an evaluation of two batches.

    Kept outputs are joined anew for each, so their size follows the symbols for what is kept.
    """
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
            sizes = next_sizes()
            steps.append(ScheduledStep(kind, recorder.begin()))
            job.evaluate(sizes, keep_labelled)
        steps.append(ScheduledStep(StepKind.END_OF_EVALUATION, recorder.begin()))
        kept.clear()
    return steps
