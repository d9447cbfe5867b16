"""Traces a job: with symbols if it can, and down whichever unknown branches need the most memory."""

import functools
import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo  # every optimizer imports it, and it refuses to load once torch is patched

import oomcheck.cuda.install
from oomcheck.config.references import import_file
from oomcheck.config.settings import Settings
from oomcheck.cuda.rules import TORCH
from oomcheck.errors import OomcheckError
from oomcheck.gpus.gpu import Gpu
from oomcheck.meta.call_sites import failing_line
from oomcheck.meta.symbolic import sizes
from oomcheck.patching import when_imported
from oomcheck.standins import extensions, loading, rnnt_asg
from oomcheck.trace.format import Shape, Trace
from oomcheck.tracing import failures, observer, self_check
from oomcheck.tracing.dispatch import collectives
from oomcheck.tracing.patches import parameters, random_draws, tensor, torch_cuda
from oomcheck.tracing.single_pass import Choices, Pass, Refused, run_job, run_pass

_MOST_BRANCHES, _MOST_CHECKS = 6, 40


@functools.cache
def install() -> None:
    """Patches torch for the rest of this process."""
    for part in (
        sizes,
        tensor,
        parameters,
        torch_cuda,
        random_draws,
        collectives,
        observer,
        loading,
        oomcheck.cuda.install,
    ):
        part.install()
    when_imported("torchaudio.functional", rnnt_asg.patch_torchaudio)
    when_imported("torch_asg", rnnt_asg.patch_torch_asg)
    torch.set_num_threads(1)  # only small tensors are really computed, and a pool of threads cannot be forked
    # A Python loop over time builds a graph as deep as the sequence is long.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 5000))


@contextmanager
def _without_collection() -> Iterator[None]:
    """When the collector frees a cycle is a matter of chance, so it only runs between steps."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        if was_on:
            gc.enable()


def _past_checks(attempt: Callable[[Choices], Pass], choices: Choices) -> Pass:
    """Real data passes the job's checks, such as `assert loss.isfinite()`, so a branch that fails one is flipped."""
    first: BaseException | None = None
    while True:
        try:
            return attempt(choices)
        except Refused as refusal:
            first = first or refusal.__cause__ or refusal
            if refusal.line in choices.flipped or len(choices.flipped) == _MOST_CHECKS:
                raise first from None
            choices = choices._replace(flipped=choices.flipped | {refusal.line})


def _first_that_works(attempt: Callable[[Choices], Pass], symbolic: bool) -> Pass:
    plain = Choices(symbolic=False, plain_totals=True)
    ways = [Choices(symbolic=True)] * symbolic + [Choices(symbolic=False), plain, plain._replace(literal_counts=True)]
    errors: list[BaseException] = []
    for choices in ways:
        try:
            done = _past_checks(attempt, choices)
        except OomcheckError:
            raise
        except (Exception, SystemExit) as error:
            errors.append(error)
            continue
        if choices.literal_counts:
            done.trace.doubts.append(
                "Sizes that depend on values follow the stand-in inputs, and not their upper bounds."
            )
        if errors and symbolic:
            line = failing_line(errors[0]) or "one line"
            done.trace.assumptions.append(f"The code at {line} needs concrete sizes, so each shape is traced alone.")
        return done
    raise failures.explain(errors[-2]) from errors[-2]


def _largest_branches(attempt: Callable[[Choices], Pass], best: Pass) -> Trace:
    """Flips each branch on an unknown value in turn, and keeps the flip if the peak rises."""
    checks, compared, failed = set(best.choices.flipped), set[str](), set[str]()
    while len(compared | failed) < _MOST_BRANCHES and len(checks) < _MOST_CHECKS:
        line = next((line for line in best.branches if line not in checks | compared | failed), None)
        if line is None:
            break
        try:
            other = attempt(best.choices._replace(flipped=best.choices.flipped | {line}))
        except Refused as refusal:
            (checks if refusal.line == line else failed).add(line)
        except (Exception, SystemExit):
            failed.add(line)
        else:
            compared.add(line)
            best = other if other.peak_and_total_bytes > best.peak_and_total_bytes else best
    for line in best.branches:
        where = f"The code at {line}" if line else "PyTorch"
        if line in compared:
            best.trace.assumptions.append(f"{where} branches on a value; the side that needs more memory is assumed.")
        elif line not in checks:
            best.trace.doubts.append(f"{where} branches on a value, and only one side was traced.")
    return best.trace


def trace_job(settings: Settings, gpu: Gpu, shape: Shape, *, symbolic: bool = True) -> Trace:
    """Raises InputError or TraceError."""
    untested = self_check.warnings_for(TORCH, trace_function, gpu)
    install()

    def job(shape: Any, tracer: observer.Observer) -> Any:
        for file in settings.extensions:
            import_file(file)
        extensions.apply_declarations()
        return run_job(settings, shape, tracer)

    attempt = functools.partial(run_pass, job, gpu, shape)
    with _without_collection():
        trace = _largest_branches(attempt, _first_that_works(attempt, symbolic))
    trace.assumptions.extend(untested)
    return trace


def trace_function(
    function: Callable[..., Any], gpu: Gpu, shape: Shape | None = None, *, symbolic: bool = True
) -> Trace:
    """Traces `function(measure, **sizes)`. What it does inside `with measure():` becomes the program `measured`."""
    install()

    def job(sizes: Any, tracer: observer.Observer) -> None:
        recorder = tracer.recorder

        @contextmanager
        def measure() -> Iterator[None]:
            recorder.begin("measured")
            recorder.enter("forward")
            yield
            recorder.begin("rest")

        tracer.built({"model": torch.nn.Module()})
        function(measure, **sizes)

    with _without_collection():
        return run_pass(job, gpu, shape or {}, Choices(symbolic)).trace
