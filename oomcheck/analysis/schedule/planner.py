"""Chooses the steps of a run that go through the allocator."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from oomcheck.analysis.replay.sequence import Stage, StepSequence
from oomcheck.analysis.schedule.timeline import Timeline
from oomcheck.trace.evaluate import distinct

EVENT_BUDGET = 3_000_000
"""The most allocations and frees that are replayed. Of a longer run, steps with a third of this are chosen, which
leaves room for those that lead up to them."""
STEP_COST = 200
"""What going from one step to the next counts for, in events."""
_FEWEST_STEPS = 32
_REPEATS = 48
"""The allocator settles within a few steps of one shape, so a run with few shapes needs few steps."""


def plan(timeline: Timeline, rooms: Sequence[int]) -> StepSequence:
    """The steps that are replayed. The first step whose peak passes each of `rooms` is among them."""
    candidates, varied = _without_repeats(timeline)
    chosen = candidates
    events = timeline.events[candidates] + STEP_COST
    if events.sum() > EVENT_BUDGET:
        allowance = max(int(EVENT_BUDGET / 3 / events.mean()), _FEWEST_STEPS)
        peaks = timeline.peaks[candidates]
        chosen = candidates[
            choose_steps(peaks, allowance, rooms, _first_and_heaviest(timeline.kinds[candidates], peaks))
        ]
    indices = list(leading_to(timeline, [*chosen.tolist(), *range(timeline.own, len(timeline.kinds))]))
    left_out = timeline.trains[np.setdiff1d(np.union1d(candidates, varied), indices, assume_unique=True)]
    steps = timeline.steps_at(indices)
    trained = {step.where.position for step in steps if step.where.kind is Stage.TRAINING and step.where.in_run}
    return StepSequence(timeline.rank, steps, len(trained), not left_out.any(), bool(left_out.all()))


def leading_to(timeline: Timeline, wanted: Iterable[int]) -> Iterator[int]:
    """The wanted steps, and of those between them all that cannot be left out without changing what is alive."""
    count, index = len(timeline.states), 0
    # Sorted by state and then by index, so that a search finds the last step of a state up to some index.
    starts = np.unique(timeline.states, return_inverse=True)[1].astype(np.int64) * count
    keys = np.sort(starts + np.arange(count))
    for target in wanted:
        while index <= target:
            latest = max(target - timeline.lead, index)
            index = int(keys[keys.searchsorted(starts[index] + latest, "right") - 1] % count)
            yield index
            index += 1


def choose_steps(peaks: np.ndarray, allowance: int, rooms: Sequence[int], required: Iterable[int] = ()) -> np.ndarray:
    """About `allowance` indices in order, given each step's estimated peak; all of them if there are no more than that.

    They are the first steps, those that set a new record (which makes the allocator ask for new segments), the heaviest
    with the step before each, those that lead up to the first step above each of `rooms`, and others evenly spaced.
    """
    count = len(peaks)
    if count <= allowance:
        return np.arange(count)
    share = max(allowance // 8, 2)
    records = np.flatnonzero(peaks[1:] > np.maximum.accumulate(peaks)[:-1]) + 1
    heaviest = np.argsort(-peaks, kind="stable")[:share]
    parts = [np.arange(share), spaced(records, 2 * share), heaviest, heaviest - 1, np.array([count - 1, *required])]
    for room in rooms:
        if peaks[first := int(np.argmax(peaks > room))] > room:
            parts.append(np.arange(first - share, first + 3))
    chosen = np.zeros(count, bool)
    chosen[np.clip(np.concatenate(parts), 0, count - 1)] = True
    chosen[spaced(np.flatnonzero(~chosen), allowance - int(chosen.sum()))] = True
    return np.flatnonzero(chosen)


def spaced(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the values, evenly spaced from the first to the last."""
    if len(values) <= count:
        return values
    return np.asarray(values[np.linspace(0, len(values) - 1, max(count, 0)).astype(int)])


def _without_repeats(timeline: Timeline) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the run's own steps, less those that repeat many earlier ones of a kind that has settled.

    Also gives the steps of the kinds with several shapes or peaks, whose order may go on fragmenting the memory.
    """
    own = slice(timeline.own)
    kinds, mebibytes = timeline.kinds[own], timeline.peaks[own] // 2**20
    columns = {"kind": kinds, "shape": timeline.shapes[own], "state": timeline.states[own], "peak": mebibytes}
    different, likeness = distinct(columns)
    variants = np.bincount(different["kind"])[kinds]
    is_new = (_earlier_equals(likeness) < _REPEATS) | (_earlier_equals(kinds) < _REPEATS * variants)
    return np.flatnonzero(is_new), np.flatnonzero(variants > 1)


def _earlier_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how many before it are the same."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return counts


def _first_and_heaviest(kinds: np.ndarray, peaks: np.ndarray) -> list[int]:
    """The indices of the first and of the heaviest step of each kind."""
    by_weight = np.argsort(-peaks, kind="stable")
    first, heaviest = (np.unique(each, return_index=True)[1] for each in (kinds, kinds[by_weight]))
    return [*first, *by_weight[heaviest]]
