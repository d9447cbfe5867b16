"""Finds the best trace of a job: with symbols if it can, and down whichever unknown branches need the most memory."""

import functools
import sys

import torch
import torch._dynamo  # every optimizer imports it, and it refuses to load once torch is patched

import oomcheck.cuda.install
from oomcheck.cuda.rules import TORCH
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import Guess, doubt, stated
from oomcheck.trace.format import Branches, Trace
from oomcheck.tracing import instrument, observer, self_check, swallowed
from oomcheck.tracing.branch_search import RunPass, largest_branches
from oomcheck.tracing.compiler import entry, triton_kernels, unpatched
from oomcheck.tracing.decoding import generate
from oomcheck.tracing.dispatch import collectives, registry
from oomcheck.tracing.patches import (
    allocator_settings,
    cards,
    cuda_graphs,
    cuda_tools,
    device_numbers,
    forward_ad,
    parameters,
    random_draws,
    sparse,
    symbolic_numbers,
    tensor,
    tensor_types,
    threads,
    torch_cuda,
)
from oomcheck.tracing.single_pass import Choices, FailedPass, Pass

_MOST_CHECKS = 40


@functools.cache
def install() -> None:
    """Patches torch for the rest of this process."""
    patches = (symbolic_numbers, tensor, parameters, torch_cuda, allocator_settings, random_draws, threads, swallowed)
    operators = (forward_ad, registry, collectives)
    with unpatched.noting_patches():
        for part in (*patches, *operators, instrument, triton_kernels, observer, oomcheck.cuda.install, entry):
            part.install()
        for part in (cards, generate, sparse, cuda_tools, cuda_graphs, tensor_types, device_numbers):
            part.install()
    torch.set_num_threads(1)  # only small tensors are really computed, and a pool of threads cannot be forked
    # A Python loop over time builds a graph as deep as the sequence is long.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 5000))


def release_warnings(gpu: Gpu) -> list[Guess]:
    """Warns if this release of torch is one that the installed tracer was not tested on."""
    return [stated(warning) for warning in self_check.warnings_for(TORCH, gpu)]


def best_trace(run: RunPass, *, symbolic: bool = True, known: Branches | None = None) -> Trace:
    """The trace of a job down its hungriest branches.

    With `known`, the branches that were searched in a job much like this one take the same sides.
    """
    known = known or Branches()
    start = Choices(False, flipped=frozenset(known.flipped), other_sides=tuple(map(frozenset, known.other_sides)))
    return largest_branches(run, _with_fewest_swallowed(run, start, _first_that_works(run, start, symbolic)), known)


def past_checks(run: RunPass, choices: Choices) -> Pass | FailedPass:
    """Runs a pass, and again for each check that it fails, or without compiling if that fails.

    Real data passes the job's checks, such as `assert loss.isfinite()`, so a branch that fails one is flipped.
    """
    first = done = run(choices)
    if isinstance(done, FailedPass) and done.compiler_failure:
        return past_checks(run, choices._replace(compiler_failure=done.compiler_failure))
    while isinstance(done, FailedPass) and done.refused_branch is not None:
        if done.refused_branch in choices.flipped or len(choices.flipped) == _MOST_CHECKS:
            return first
        choices = choices._replace(flipped=choices.flipped | {done.refused_branch})
        done = run(choices)
    return done


def _first_that_works(run: RunPass, start: Choices, symbolic: bool) -> Pass:
    """The first pass that comes to its end, of several with ever more concrete sizes."""
    plain = start._replace(plain_totals=True)
    ways = [start, plain, plain._replace(literal_counts=True)]
    if symbolic:
        ways.insert(0, start._replace(symbolic=True))
    failed: list[FailedPass] = []
    for choices in ways:
        done = past_checks(run, choices)
        if isinstance(done, FailedPass):
            failed.append(done)
            continue
        if choices.literal_counts:
            done.trace.guesses.append(
                doubt(
                    "Sizes that depend on values follow the stand-in inputs, since the job fails at their bounds.",
                    "Give the most that each can be under `bounds`.",
                    line=failed[-1].line,
                    key="bounds",
                )
            )
        if failed and symbolic:
            done.trace.guesses.append(needs_concrete_sizes(failed[0].line))
        return done
    # The pass with plain sizes is closest to a real run. The last one may have failed on our made-up values.
    raise failed[-2].error


def needs_concrete_sizes(line: str) -> Guess:
    return stated(f"The code at {line or 'one line'} needs concrete sizes, so each shape is traced alone.", line=line)


def _with_fewest_swallowed(run: RunPass, start: Choices, done: Pass) -> Pass:
    """`done`, or a pass with plain numbers if the job catches fewer of the tracer's errors there.

    Most errors that only tracing causes come from symbols, and so go away with plain numbers.
    """
    if done.swallowed and not done.choices.plain_totals:
        plain = past_checks(run, start._replace(plain_totals=True))
        if isinstance(plain, Pass) and plain.swallowed < done.swallowed:
            plain.trace.guesses.append(stated("The job catches an error about symbols, so each shape is traced alone."))
            return plain
    return done
