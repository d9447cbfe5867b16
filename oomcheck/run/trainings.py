"""Traces each training that a command runs, and keeps the one that needs the most."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from oomcheck.allocator.caching import CACHE_TOLERANCE
from oomcheck.command.command import MOST_TRAININGS
from oomcheck.errors import TraceError
from oomcheck.gpus.cards import unmeasured_overhead
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import Guess, as_clause, doubt, stated
from oomcheck.run.children.board import Key, Use
from oomcheck.run.children.root import Gathered
from oomcheck.run.one_pass import Plan
from oomcheck.run.writing.peaks import need_of
from oomcheck.trace.format import Trace
from oomcheck.tracing.single_pass import Choices
from oomcheck.units import format_bytes

_CACHED = 1 + CACHE_TOLERANCE
"""The ratio of reserved bytes to tensors that is allowed for in a process that is not replayed."""
_ONE_BY_ONE = "Check each as a command of its own."


class Training(NamedTuple):
    trace: Trace
    gathered: Gathered
    choices: Choices
    plan: Plan
    """With these choices and this plan the training runs through, for the sake of what follows it."""


def heaviest(trace_next: Callable[[Mapping[Key, tuple[Choices, Plan]]], Training], gpu: Gpu) -> Trace:
    """The trace of the training that needs the most, with the doubts of them all.

    `trace_next` traces the first training that is none of those given.
    """
    found, guesses = [trace_next({})], list[Guess]()
    while found[-1].gathered.has_more and not guesses:
        if len(found) == MOST_TRAININGS:
            guesses.append(doubt(f"The command runs over {MOST_TRAININGS} trainings.", _ONE_BY_ONE))
            break
        try:
            found.append(trace_next({each.gathered.key: each[2:] for each in found if each.gathered.key}))
        except TraceError as error:
            what = f"Training {len(found) + 1} of the command could not be traced: {as_clause(error.reason)}"
            guesses.append(doubt(what, error.remedy))
    chosen = max(found, key=lambda each: need_of(each.trace))
    guesses += [guess for each in found for guess in (*each.trace.doubts, *each.gathered.guesses)]
    guesses += _of_other_processes(found[-1].gathered.uses, need_of(chosen.trace)[0], gpu)
    if len(found) > 1:
        line = f"`{chosen.gathered.command}`" if chosen.gathered.command else "its own"
        guesses.append(stated(f"The command runs {len(found)} trainings. The figures are the heaviest's, {line}."))
    elif chosen.gathered.command:
        guesses.append(stated(f"The training that the command starts is `{chosen.gathered.command}`."))
    assert chosen.trace.script
    chosen.trace.script.loop.update(trainings=len(found), command=chosen.gathered.command)
    chosen.trace.guesses.extend(guesses)
    return chosen.trace


def _of_other_processes(uses: Sequence[Use], peak: int, gpu: Gpu) -> Iterator[Guess]:
    """Doubts that bound the processes which only evaluate, and those that share a card at one time."""
    for use in uses:
        if not use.trains and (more := int(_CACHED * use.peak) - peak) > 0:
            what = f"`{use.command}` trains nothing, and its tensors take {format_bytes(use.peak)} of the card."
            yield doubt(what, "Give that step a smaller batch.")._replace(most_bytes=more)
    context = unmeasured_overhead(gpu.capability, gpu.multiprocessors)[0]
    for use in uses:
        beside = [
            each for each in uses if _first_card(each) == _first_card(use) and each.began <= use.began < each.ended
        ]
        if len(beside) > 1:
            more = int(_CACHED * sum(each.peak for each in beside)) + (len(beside) - 1) * context - peak
            names = " and ".join(f"`{each.command}`" for each in itertools.islice(beside, 3))
            what = f"{names} use one card at the same time."
            yield doubt(what, "Run them in turn, or on cards of their own.")._replace(most_bytes=max(more, 0))


def _first_card(use: Use) -> str:
    return use.key[0].partition(",")[0] or "0"
