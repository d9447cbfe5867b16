"""One pass: a job runs once under the tracer, and what it allocated is written out as a trace."""

import gc
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch

from oomcheck.cuda.kernels import blas
from oomcheck.errors import OomcheckError, TraceError
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import TRIFLE, Guess, doubt
from oomcheck.meta.call_sites import OUTERMOST, failing_line, is_deliberate
from oomcheck.meta.ranks import Siblings
from oomcheck.meta.recorder import RecordedAllocation, Recorder
from oomcheck.meta.state import Tracing, slot
from oomcheck.meta.symbolic.algebra import Algebra, NodeTable
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.symbolic.sym_nodes import Integer
from oomcheck.meta.values.choices import bound_key
from oomcheck.trace.format import Certainty, Program, Risk, Trace
from oomcheck.trace.schedule import TRAINING_KINDS, Renewal, ScheduledStep
from oomcheck.trace.script import ScriptTrace
from oomcheck.trace.symbols import Shape, Suffix, suffix_of
from oomcheck.tracing import assemble, failures
from oomcheck.tracing.annotator import SymbolValues, annotated_by
from oomcheck.tracing.compiler import entry, triton_kernels
from oomcheck.tracing.compiler.state import Compilation
from oomcheck.tracing.dispatch.mode import MemoryMode
from oomcheck.tracing.long_loops.state import LongLoops
from oomcheck.tracing.observer import Observer
from oomcheck.tracing.patches import allocator_settings, random_draws, threads
from oomcheck.tracing.patches.allocator_settings import AllocatorCalls
from oomcheck.tracing.swallowed import Swallowed

_LIBRARIES = ("torch", "torchvision", "transformers", "peft", "timm", "diffusers")


class Choices(NamedTuple):
    """What may differ from one pass of a job to the next."""

    symbolic: bool
    literal_counts: bool = False
    flipped: frozenset[str] = frozenset()
    plain_totals: bool = False
    """Whether the sums of lengths are pinned too."""
    guess_offset: int = 0
    other_sides: tuple[frozenset[str], ...] = ()
    compiler_failure: str = ""
    """Why code under `torch.compile` is run as it is, after a pass that compiled it failed."""
    loop_rounds: int = 0
    """After how many rounds a long loop is ended, if at all."""
    spread_rounds: bool = False


class ShortLoops(NamedTuple):
    """The loops that a pass ended early."""

    lines: Sequence[str] = ()
    rounds_run: Mapping[int, int] = {}
    """The rounds that each loop ran, by the node of its true count."""
    numbers: Sequence[float] = ()
    irregular: bool = False


class Pass(NamedTuple):
    trace: Trace
    choices: Choices
    peak_and_total_bytes: tuple[int, int]
    """Ranks passes. The total breaks a tie, as when the optimizer sets the peak here and activations would at a larger
    batch."""
    branches: list[str]
    guess_doubts: Sequence[Guess] = ()
    """The doubts about guessed integers that reach no size as symbols. Another guess may show them to be harmless."""
    swallowed: int = 0
    """How many errors of the tracer's own the job caught."""
    trained: frozenset[str] = frozenset()
    """The parameters that got a gradient."""
    peers: frozenset[int] = frozenset()
    """The ranks that may run other code."""
    singled_out: frozenset[int] = frozenset()
    """The ranks that a test may treat otherwise, if the number that it reads is the rank."""
    loops: ShortLoops = ShortLoops()
    siblings: Siblings | None = None


class FailedPass(NamedTuple):
    error: TraceError
    line: str
    """The line that raised."""
    refused_branch: str | None
    """If the job's own check raised after a branch on an unknown value, the line of that branch."""
    compiler_failure: str = ""
    loops: ShortLoops = ShortLoops()
    shared_layers: bool = False
    """Whether any layer ran hollow, which may be the cause."""


class Progression(NamedTuple):
    """What a job tells of the steps that it ran."""

    schedule: list[ScheduledStep]
    renewal: Renewal | None = None
    is_steady: bool = True
    held: object = None
    """Whatever must not be freed before the trace is written."""


TracedJob = Callable[[SymbolValues, Observer], Progression]


def _sizes(algebra: Algebra, shape: Shape, choices: Choices) -> dict[str, Any]:
    """What the job is given for each symbol. A size of 1 broadcasts and has no stride of its own, so it is pinned."""
    sizes = {}
    for name, value in shape.items():
        symbol = algebra.symbol(name, value)
        if suffix_of(name) is not Suffix.LENGTH and not choices.plain_totals:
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

    return [
        name for name, value in shape.items() if value > 1 and suffix_of(name) is not Suffix.PADDED and not free(name)
    ]


def guess_doubt(line: str) -> Guess:
    if not line:
        return doubt("PyTorch takes a size from values that cannot be known.", "Pass that size as a number.")
    what = f"The code at {line} takes a size from values that cannot be known."
    return doubt(what, f"Give the most as {bound_key(line)}.", line=line, key="bounds")


def _script_doubts(observer: Observer) -> list[Guess]:
    """A doubt for each TorchScript function that allocates a notable share of the peak.

    TorchScript differentiates a whole function at once, and keeps other tensors for it than autograd does.
    """
    peak = need_of(observer.recorder)[0] if observer.scripted_bytes else 0
    names = {name: None for (name, _), size in observer.scripted_bytes.items() if size > peak * TRIFLE}
    return [
        doubt(
            f"`{name}` is traced as plain Python, and under `torch.jit.script` its backward pass can need more.",
            "Run it without TorchScript, or measure the job with `oomcheck verify`.",
        )
        for name in names
    ]


def _write(observer: Observer, progression: Progression, table: NodeTable) -> tuple[Trace, list[Guess]]:
    """The trace, and its doubts about guessed integers that only its guards depend on."""
    tracing = observer.tracing
    training = sorted({step.program for step in progression.schedule if step.kind in TRAINING_KINDS})
    assembler = assemble.Assembler(tracing.recorder, table, dict(pairwise(training)))
    programs, renewal = assemble.DistinctPrograms(assembler), progression.renewal
    schedule = programs.numbered(progression.schedule)
    renewal = renewal and renewal._replace(schedule=programs.numbered(renewal.schedule))
    in_sizes = set(table.guesses)
    guards = [
        table.index(condition) if truth else table.node("not", table.index(condition))
        for condition, truth in tracing.algebra.guards.items()
    ]
    trace = new_trace(observer, table, programs.programs, schedule)
    trace = replace(trace, renewal=renewal, is_steady=progression.is_steady)
    trace = replace(trace, guards=guards, example=dict(tracing.shape), pinned=_pinned(tracing.algebra, tracing.shape))
    return trace, [guess_doubt(line) for line in table.guesses - in_sizes]


def new_trace(
    observer: Observer,
    table: NodeTable,
    programs: list[Program],
    schedule: list[ScheduledStep],
    script: ScriptTrace | None = None,
) -> Trace:
    """A trace with no guards of its own."""
    tracing = observer.tracing
    threads.note_risks(tracing)
    risks = [Risk(assemble.node(table, size), guess) for guess, size in tracing.guesses.items() if size is not None]
    guesses = [guess for guess, size in tracing.guesses.items() if size is None]
    guesses += [*_script_doubts(observer), *map(guess_doubt, sorted(table.guesses))]
    return Trace(
        nodes=table.nodes,
        guards=[],
        example={},
        pinned=[],
        programs=programs,
        schedule=schedule,
        script=script,
        guesses=[*guesses, *triton_kernels.doubts_if_missing(tracing.recorder)],
        risks=risks,
        parameters=observer.parameters,
        trainable_parameters=observer.trainable,
        repeated_blocks=observer.repeated_blocks,
        module_parameters=observer.module_parameters,
        communicators=sum(tracing.ranks.groups.values()),
        compiled=tracing.part(Compilation).graphs > 0,
        uncompiled=tracing.part(Compilation).left_out,
        card=tracing.cards.fields_read,
        allocator=tracing.part(AllocatorCalls).text,
        memory_fraction=tracing.part(AllocatorCalls).memory_fraction,
        versions={name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules},
    )


def needed_bytes(allocation: RecordedAllocation) -> int:
    return 0 if allocation.request.certainty == Certainty.TRIAL else hint(allocation.request.size)


def need_of(recorder: Recorder) -> tuple[int, int]:
    """The peak and the total bytes by which a pass is ranked against others."""
    return assemble.peak_and_total_bytes(chain.from_iterable(recorder.programs), needed_bytes)


def short_loops(observer: Observer) -> ShortLoops:
    loops = observer.tracing.part(LongLoops)
    # What TorchScript hides is judged by its share of the peak, which a short loop would understate.
    return ShortLoops(list(loops.lines), {}, loops.numbers, loops.irregular or bool(observer.scripted_bytes))


def finish_pass(observer: Observer, progression: Progression, choices: Choices) -> Pass:
    tracing, table = observer.tracing, NodeTable()
    observer.label_evaluations()
    trace, guess_doubts = _write(observer, progression, table)
    rounds_run = {table.index(count): rounds for count, rounds in tracing.part(LongLoops).rounds_run.items()}
    short = short_loops(observer)._replace(rounds_run=rounds_run)
    rank, swallowed = need_of(tracing.recorder), len(tracing.part(Swallowed))
    trained = frozenset(observer.trained)
    return Pass(trace, choices, rank, list(tracing.unknowns.branches), guess_doubts, swallowed, trained, loops=short)


def failed_pass(tracing: Tracing, error: BaseException) -> FailedPass:
    refused = next(reversed(tracing.unknowns.branches)) if tracing.unknowns.branches and is_deliberate(error) else None
    short = ShortLoops(list(tracing.part(LongLoops).lines))
    return FailedPass(failures.explain(error), failing_line(error), refused, entry.failure_behind(error), short)


def new_tracing(gpu: Gpu, shape: Shape, choices: Choices) -> Tracing:
    recorder = Recorder(blas.workspaces)
    tracing = Tracing(gpu, dict(shape), Algebra(Integer), recorder, recorder)
    tracing.unknowns.flipped = choices.flipped
    tracing.unknowns.literal_counts = choices.literal_counts
    tracing.unknowns.guess_offset, tracing.unknowns.other_sides = choices.guess_offset, choices.other_sides
    tracing.part(Compilation).refused = choices.compiler_failure
    loops = tracing.part(LongLoops)
    loops.rounds, loops.spread = choices.loop_rounds, choices.spread_rounds
    return tracing


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    """Traces what runs inside. When the collector frees a cycle is a matter of chance, so it is off."""
    collecting = gc.isenabled()
    gc.disable()
    slot.share(observer.tracing)
    random_draws.seed()
    try:
        with warnings.catch_warnings(), annotated_by(observer), MemoryMode(observer.tracing), torch.enable_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        slot.share(None)
        if collecting:
            gc.enable()


def run_pass(job: TracedJob, gpu: Gpu, shape: Shape, choices: Choices) -> Pass | FailedPass:
    """Runs a job once under the tracer. Raises only oomcheck's own errors, which no other choice would get past."""
    observer = Observer(new_tracing(gpu, shape, choices))
    allocator_settings.follow_environment(observer.tracing, allocator_settings.inherited_variables())
    with observed_by(observer):
        try:
            return finish_pass(observer, job(_sizes(observer.tracing.algebra, shape, choices), observer), choices)
        except OomcheckError:
            raise
        except (Exception, SystemExit) as error:
            return failed_pass(observer.tracing, error)._replace(shared_layers=observer.layers.has_run_hollow)


OUTERMOST.append(run_pass.__code__)
