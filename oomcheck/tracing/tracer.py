"""Finds the best trace of a job: with symbols if it can, and down whichever unknown branches need the most memory."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo  # every optimizer imports it, and it refuses to load once torch is patched

import oomcheck.cuda.install
from oomcheck.cuda.rules import TORCH
from oomcheck.errors import OomcheckError
from oomcheck.gpus.gpu import Gpu
from oomcheck.standins import loading, rnnt_asg
from oomcheck.standins.annotator import SymbolValues
from oomcheck.trace.format import Trace
from oomcheck.trace.labels import Phase
from oomcheck.trace.schedule import Step, StepKind
from oomcheck.trace.symbols import Shape
from oomcheck.tracing import instrument, observer, self_check
from oomcheck.tracing.dispatch import collectives
from oomcheck.tracing.patches import allocator_settings, parameters, random_draws, symbolic_numbers, tensor, torch_cuda
from oomcheck.tracing.single_pass import Choices, FailedPass, Pass, Progression, run_pass

_MOST_BRANCHES, _MOST_CHECKS = 6, 40

RunPass = Callable[[Choices], Pass | FailedPass]


@functools.cache
def install() -> None:
    """Patches torch for the rest of this process."""
    patches = (symbolic_numbers, tensor, parameters, torch_cuda, allocator_settings, random_draws)
    for part in (*patches, instrument, collectives, loading, rnnt_asg, observer, oomcheck.cuda.install):
        part.install()
    torch.set_num_threads(1)  # only small tensors are really computed, and a pool of threads cannot be forked
    # A Python loop over time builds a graph as deep as the sequence is long.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 5000))


def prepare(gpu: Gpu) -> list[str]:
    """Installs the tracer, and gives a warning if this release of torch is one that it was not tested on."""
    install()
    return self_check.warnings_for(TORCH, gpu)


def best_trace(run: RunPass, *, symbolic: bool = True) -> Trace:
    return largest_branches(run, _first_that_works(run, symbolic))


def past_checks(run: RunPass, choices: Choices) -> Pass | FailedPass:
    """Real data passes the job's checks, such as `assert loss.isfinite()`, so a branch that fails one is flipped."""
    first = done = run(choices)
    while isinstance(done, FailedPass) and done.refused_branch is not None:
        if done.refused_branch in choices.flipped or len(choices.flipped) == _MOST_CHECKS:
            return first
        choices = choices._replace(flipped=choices.flipped | {done.refused_branch})
        done = run(choices)
    return done


def _first_that_works(run: RunPass, symbolic: bool) -> Pass:
    """Tries ever more concrete sizes."""
    plain = Choices(symbolic=False, plain_totals=True)
    ways = [Choices(symbolic=True)] * symbolic + [Choices(symbolic=False), plain, plain._replace(literal_counts=True)]
    failed: list[FailedPass] = []
    for choices in ways:
        done = past_checks(run, choices)
        if isinstance(done, FailedPass):
            failed.append(done)
            continue
        if choices.literal_counts:
            done.trace.doubts.append(
                "Sizes that depend on values follow the stand-in inputs, and not their upper bounds."
            )
        if failed and symbolic:
            line = failed[0].line or "one line"
            done.trace.assumptions.append(f"The code at {line} needs concrete sizes, so each shape is traced alone.")
        return done
    # The pass with plain sizes is closest to a real run. The last one may have failed on our made-up values.
    raise failed[-2].error


def largest_branches(run: RunPass, best: Pass) -> Trace:
    """Flips each branch on an unknown value in turn, and keeps the flip if the peak rises."""
    checks, compared, failed = set(best.choices.flipped), set[str](), set[str]()
    while len(compared | failed) < _MOST_BRANCHES and len(checks) < _MOST_CHECKS:
        line = next((line for line in best.branches if line not in checks | compared | failed), None)
        if line is None:
            break
        try:
            other = run(best.choices._replace(flipped=best.choices.flipped | {line}))
        except OomcheckError:
            failed.add(line)
            continue
        if isinstance(other, FailedPass):
            (checks if other.refused_branch == line else failed).add(line)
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


def trace_function(
    function: Callable[..., Any], gpu: Gpu, shape: Shape | None = None, *, symbolic: bool = True
) -> Trace:
    """Traces `function(measure, **sizes)` in this process. What it does inside `with measure():` becomes the update."""
    install()

    def job(sizes: SymbolValues, watcher: observer.Observer) -> Progression:
        schedule = [Step(StepKind.SETUP, 0)]

        @contextmanager
        def measure() -> Iterator[None]:
            schedule.append(Step(StepKind.UPDATE, watcher.recorder.begin()))
            watcher.enter(Phase.FORWARD)
            yield
            watcher.recorder.begin()

        watcher.built({"model": torch.nn.Module()})
        function(measure, **sizes)
        return Progression(schedule)

    done = run_pass(job, gpu, shape or {}, Choices(symbolic))
    if isinstance(done, FailedPass):
        raise done.error
    return done.trace
