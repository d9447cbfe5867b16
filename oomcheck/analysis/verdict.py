"""Weighs the guesses of a case against its replays. Its doubts and its verdict are decided here and nowhere else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from oomcheck.analysis.replay.live_tensors import Resident, StepRecord
from oomcheck.analysis.replay.sequence import Stage
from oomcheck.analysis.replay.size_slots import Lean
from oomcheck.analysis.replay.step_peak import StepPeak, changes_of
from oomcheck.analysis.workload import full_room, safe_room
from oomcheck.errors import TraceError
from oomcheck.guesses import MEASURE_IT, TRIFLE, Guess, distinct, either_way, upper_bound
from oomcheck.result import Verdict
from oomcheck.trace.format import Certainty, traced_eagerly
from oomcheck.trace.labels import GRADIENT_OF, Category, Phase
from oomcheck.units import format_bytes

if TYPE_CHECKING:
    from oomcheck.analysis.case import Case

_COMPILED_EXCESS = 0.21
"""The share by which a compiled job may need more than its eager trace.

Of twelve jobs on the mock GPU, the worst reserved 6,140 MiB compiled and 5,100 MiB eagerly.
"""
_MOST_GRADIENTS = 4
"""The most bytes of gradients for each byte of weights.

A `.grad` may be alive beside the one that replaces it, and each may be in double precision.
"""


def guesses_of(case: Case[Any]) -> list[Guess]:
    """Every guess that a verdict can rest on."""
    return distinct([*case.workload.guesses, *_of_uncompiled_code(case), *case.gpu.guesses])


def _of_uncompiled_code(case: Case[Any]) -> Iterator[Guess]:
    """A bounded guess for each reason that compiled code was traced eagerly.

    A compiled backward returns all gradients at once, so it may also hold a second copy of those that are kept.
    """
    for reason in {traced.trace.uncompiled for traced in case.run.traces} - {""}:
        most = max(int(_COMPILED_EXCESS * case.reported.allocated), _held_at_peak(case, Category.GRADIENTS))
        yield either_way(traced_eagerly(reason), MEASURE_IT)._replace(most_bytes=most)


def _held_at_peak(case: Case[Any], *categories: Category) -> int:
    if not case.reported.peak:
        return 0
    held = StepPeak(case.reported.memory, case.reported.peak[1]).breakdown()
    return sum(held[category] for category in categories)


def _kept_before_peak(case: Case[Any]) -> list[Resident]:
    """What earlier steps had left when the one with the peak began."""
    return case.reported.memory.residents_before(case.reported.peak[1]) if case.reported.peak else []


def doubts_of(case: Case[Any]) -> list[Guess]:
    """The guesses that can understate, but for trifles and for those whose bounds the card has room for."""
    trifle = case.gpu.capacity_bytes * TRIFLE
    risky = [guess for guess in case.guesses if guess.may_understate]
    unbounded = [guess for guess in risky if guess.most_bytes is None]
    bounded = [guess for guess in risky if guess.most_bytes is not None]
    most = sum(guess.most_bytes or 0 for guess in bounded)
    if most <= trifle or (most < safe_room(case.gpu) and case.passes(safe_room(case.gpu) - most, case.leans)):
        return unbounded
    return [*unbounded, *sorted(bounded, key=lambda guess: -(guess.most_bytes or 0))]


def is_open_ended(case: Case[Any]) -> bool:
    """Whether a doubt of the case would stay with a smaller batch too, as far as can be told."""
    return any(guess.most_bytes is None or guess.most_bytes >= safe_room(case.gpu) for guess in case.doubts)


def overflows(case: Case[Any]) -> bool:
    """Whether the run fails even where cuDNN gives up the workspaces that it can do without."""
    if case.stop is None:
        return False
    return not (Certainty.ELASTIC in case.certainties and case.passes(full_room(case.gpu), [Lean.LOW]))


def guesses_behind_overflow(case: Case[Any]) -> list[Guess]:
    """The guesses that can overstate, if the job overflows with them and is not seen to overflow without them."""
    if not overflows(case) or _overflows_on_state_alone(case):
        return []
    if impossible := _impossible_figures(case):
        return impossible
    if not (high := [guess for guess in case.guesses if guess.may_overstate]):
        return []
    # A lower end can be traced for bounded sizes alone, and would change nothing beside a guess that goes either way.
    if any(guess.may_understate for guess in high) or (lower := case.workload.at_least()) is None:
        return high
    try:
        least = case.instead(lower)
        if not overflows(least):
            return high
        return [guess for guess in least.guesses if guess.may_overstate]
    except TraceError:
        return high


def _impossible_figures(case: Case[Any]) -> list[Guess]:
    """A guess that disowns the figures, if they hold far more gradients than the trained weights can have."""
    gradients = sum(resident.bytes for resident in _kept_before_peak(case) if resident.name.startswith(GRADIENT_OF))
    trained = max(traced.trace.trainable_parameters for traced in case.run.traces)
    weights = max(4 * trained, _held_at_peak(case, Category.PARAMETERS))
    if gradients <= _MOST_GRADIENTS * weights + case.gpu.capacity_bytes * TRIFLE:
        return []
    what = f"The figures hold {format_bytes(gradients)} of gradients for {format_bytes(weights)} of weights"
    return [upper_bound(f"{what}, which is a fault in oomcheck unless the job keeps old gradients.", MEASURE_IT)]


def _overflows_on_state_alone(case: Case[Any]) -> bool:
    """Whether the job fails in its set-up, or its weights, gradients and optimizer state alone overflow the card.

    No guess about what a step computes changes those.
    """
    assert case.stop
    if case.stop.where.kind is Stage.SETUP:
        return True
    usable: int = case.workload.usable(full_room(case.gpu))
    kinds = Category.PARAMETERS, Category.OPTIMIZER
    moments = _kept_before_peak(case), case.reported.memory.residents()  # the peak may come before there is any state
    at_peak, at_end = (sum(each.bytes for each in kept if each.tensor.category in kinds) for kept in moments)
    gradients = _gradients_at_update(case.reported.peak[1]) if case.reported.peak else 0
    return max(at_peak + gradients, at_end) > usable


def _gradients_at_update(record: StepRecord) -> int:
    """The bytes of gradients that a step has made and still holds when its optimizer first allocates, or else 0."""
    total = 0
    for _, held, sign in (each for each in changes_of(record) if not isinstance(each.key, Resident)):
        if held.tensor.phase is Phase.OPTIMIZER:
            return total
        if held.tensor.category is Category.GRADIENTS:
            total += sign * held.bytes
    return 0


def verdict_of(case: Case[Any]) -> Verdict:
    if overflows(case) and not case.behind_overflow:
        return "oom"
    if case.behind_overflow or case.doubts:
        return in_doubt(case)
    return "fits" if case.stop is None and case.survives() else "tight"


def in_doubt(case: Case[Any]) -> Verdict:
    """The verdict of a case that has a doubt."""
    return "tight" if case.workload.allows_doubts else "unknown"
