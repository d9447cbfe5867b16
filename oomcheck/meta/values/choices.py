"""Branches on what cannot be known. A pass takes one side of each, and the tracer runs further passes for the others.

A branch is named by its `file:line`. A second test on that line adds `#1`, and the second of several outcomes `#0=1`.
"""

import linecache
from collections.abc import Sequence
from typing import TypeVar

from oomcheck.guesses import doubt
from oomcheck.meta.call_sites import current_instruction, current_line
from oomcheck.meta.state import current
from oomcheck.meta.symbolic.sizes import hint

Outcome = TypeVar("Outcome")

MOST_OUTCOMES = 8
"""A draw with more outcomes than this is tried at its two ends."""
_ROUNDS_OF_A_LOOP, _MOST_VISITS = 8, 4096


def line_of(branch: str) -> str:
    """The `file:line` in the name of a branch."""
    line, mark, end = branch.rpartition("#")
    return line if mark and ":" not in end else branch


def source_of(line: str) -> str:
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip() if number.isdigit() else ""


def bound_key(line: str) -> str:
    """What to write under `bounds` for this line."""
    return '`bounds: {"' + line.replace("\\", "/").rpartition("/")[2] + '": N}`'


def visit() -> tuple[str, int, int]:
    """The line that is running, the number of this test on it, and how often the step has come here."""
    tracing, line, instruction = current(), current_line(), current_instruction()
    tests = tracing.unknowns.tests_on_line.setdefault(line, [])
    if instruction not in tests:
        tests.append(instruction)
    number = tests.index(instruction)
    key = f"{line}#{number}", len(tracing.recorder.programs)
    tracing.unknowns.visits[key] += 1
    return line, number, tracing.unknowns.visits[key]


def decide(usual: bool) -> bool:
    """The outcome of a test of an unknown value. If it would keep a loop going for ever, it is reversed in the end."""
    tracing, (line, number, visits) = current(), visit()
    outcome = tracing.branch(f"{line}#{number}" if number else line, usual)
    if tracing.is_steered and (tracing.decoding or not source_of(line).startswith("while ")):
        return outcome
    bound = tracing.unknowns.bound_at(line)
    source = source_of(line)
    if source.startswith("while ") and outcome == source.startswith("while not "):  # the loop ends here
        return outcome
    rounds = _ROUNDS_OF_A_LOOP if source.startswith("while ") else _MOST_VISITS
    if visits % ((rounds if bound is None else hint(bound)) + 1):
        return outcome
    if bound is None:
        tracing.guess(
            doubt(
                f"The loop at {line} ends on a value, and was ended after {rounds:,} rounds.",
                f"Give the most that it can take as {bound_key(line)}.",
                line=line,
                key="bounds",
            )
        )
    return not outcome


def pick(outcomes: Sequence[Outcome], place: tuple[str, int, int] | None = None) -> Outcome:
    """The first outcome, or the one whose turn it is. `place` is a visit that has been counted already."""
    line, number, _ = place or visit()
    chosen = outcomes[0]
    for index in range(1, len(outcomes)):
        if current().branch(line if (number, index) == (0, 1) else f"{line}#{number}={index}", False):
            chosen = outcomes[index]
    return chosen
