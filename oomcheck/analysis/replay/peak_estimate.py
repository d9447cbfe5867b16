"""The allocated peak without an allocator: a cheap figure for every batch, to rank batches and to aim searches."""

from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from oomcheck.analysis.replay.size_slots import SizeSlots
from oomcheck.trace.evaluate import Columns, take
from oomcheck.trace.format import Action, Program

FOLLOWED_SHAPES = 48
_CHUNK = 2**21


class PeakEstimate:
    """The sum of the live blocks as `before` and then `programs` run at one shape. Only `programs` can hold the peak.

    A replay's peak is a little higher, since the allocator does not split off small remainders.
    """

    def __init__(self, sizes: SizeSlots, before: Sequence[Program], programs: Sequence[Program]) -> None:
        self._sizes = sizes
        survivors: dict[str, deque[int]] = defaultdict(deque)
        changes = [change for program in before for change in _changes(program, sizes, survivors)]
        self._start = len(changes)
        changes += [change for program in programs for change in _changes(program, sizes, survivors)]
        signed = np.array(changes, np.int64)
        self._slots, self._signs = np.where(signed < 0, ~signed, signed), np.where(signed < 0, -1.0, 1.0)

    def peaks(self, columns: Columns, weights: np.ndarray) -> np.ndarray:
        """Follows every event for some shapes, and looks at the others only at the moments when those peak."""
        count = len(columns["batch"])
        if len(self._slots) == self._start:
            return np.zeros(count)
        spaced = np.linspace(0, count - 1, min(count, FOLLOWED_SHAPES)).astype(int)
        extremes = [pick(column) for column in columns.values() for pick in (np.argmin, np.argmax)]
        moments = self._moments(take(columns, np.array(sorted({*spaced, *extremes}))), weights)
        peaks = self._highest(columns, weights, moments)
        if count > FOLLOWED_SHAPES:
            more = self._moments(take(columns, np.argsort(peaks)[-FOLLOWED_SHAPES:]), weights) - moments
            peaks = np.maximum(peaks, self._highest(columns, weights, more)) if more else peaks
        return peaks

    def before(self, columns: Columns, weights: np.ndarray) -> np.ndarray:
        """What is alive when `programs` start."""
        return self._highest(columns, weights, {self._start - 1})

    def _moments(self, columns: Columns, weights: np.ndarray) -> set[int]:
        return {
            self._start + int(np.cumsum(blocks[self._slots] * self._signs)[self._start :].argmax())
            for blocks in self._sizes.blocks_over(columns, weights).T
        }

    def _live(self, moment: int) -> np.ndarray:
        return np.bincount(self._slots[: moment + 1], self._signs[: moment + 1], len(self._sizes.kinds))

    def _highest(self, columns: Columns, weights: np.ndarray, moments: set[int]) -> np.ndarray:
        live = np.array([self._live(moment) for moment in moments])
        return highest_sum(self._sizes, live, columns, weights)


def highest_sum(sizes: SizeSlots, counts: np.ndarray, columns: Columns, weights: np.ndarray) -> np.ndarray:
    """For each shape, the most bytes in any row of `counts`, which says how many tensors there are of each slot."""
    step = max(_CHUNK // len(sizes.expressions.nodes), 1)
    parts = (take(columns, slice(start, start + step)) for start in range(0, len(columns["batch"]), step))
    return np.concatenate([(counts @ sizes.blocks_over(part, weights)).max(0) for part in parts])


def net_counts(sizes: SizeSlots, before: Sequence[Program], programs: Sequence[Program]) -> np.ndarray:
    """For each of `programs`, how many more tensors of each slot are alive after it than before."""
    survivors: dict[str, deque[int]] = defaultdict(deque)
    for program in before:
        _changes(program, sizes, survivors)
    counts = np.zeros((len(programs), len(sizes.kinds)))
    for row, program in zip(counts, programs, strict=True):
        signed = np.array(_changes(program, sizes, survivors), np.int64)
        np.add.at(row, np.where(signed < 0, ~signed, signed), np.where(signed < 0, -1, 1))
    return counts


def _changes(program: Program, sizes: SizeSlots, survivors: dict[str, deque[int]]) -> list[int]:
    """A slot for each allocation and its complement for each free."""
    slots, changes = sizes.slots(program.tensors), []
    allocate, free, free_earlier = map(int, (Action.ALLOCATE, Action.FREE, Action.FREE_EARLIER))
    for action, operand in program.events:
        if action == allocate:
            changes.append(slots[operand])
        elif action == free:
            changes.append(~slots[operand])
        elif action == free_earlier and (queue := survivors[program.earlier[operand]]):
            changes.append(~queue.popleft())
    for survivor in program.survivors:
        survivors[survivor.name].append(slots[survivor.tensor])
    return changes
