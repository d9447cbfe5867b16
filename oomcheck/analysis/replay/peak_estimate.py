"""The allocated peak without an allocator: a cheap figure for every batch, to rank batches and to aim searches."""

from collections.abc import Sequence

import numpy as np

from oomcheck.analysis.replay.given_blocks import GivenBlocks
from oomcheck.analysis.replay.live_tensors import LiveTensors, Resident
from oomcheck.analysis.replay.prepared_trace import PreparedProgram, PreparedTrace
from oomcheck.analysis.replay.size_slots import SizeSlots
from oomcheck.trace.evaluate import Columns, take

FOLLOWED_SHAPES, _FEWEST_FOLLOWED = 48, 6
_MOST_EVENTS = 2**21
"""The budget of events over all the followed shapes, so that a very long program is followed at fewer shapes."""
_CHUNK = 2**21


class PeakEstimate:
    """The sum of the live blocks as `before` and then `programs` run at one shape. Only `programs` can hold the peak.

    A replay's peak is a little higher, since the allocator does not split off small remainders.
    """

    def __init__(
        self, traced: PreparedTrace, before: Sequence[PreparedProgram], programs: Sequence[PreparedProgram]
    ) -> None:
        self._sizes = traced.sizes
        changes = _slot_changes(traced, [*before, *programs])
        self._start = sum(map(len, changes[: len(before)]))
        signed = np.concatenate(changes)
        self._slots, self._signs = np.abs(signed) - 1, np.sign(signed).astype(float)

    def peaks(self, columns: Columns, weights: np.ndarray) -> np.ndarray:
        """The estimated peak at each shape.

        Some shapes are followed through every event. The others are looked at only at the events where those peak.
        """
        count = len(columns["batch"])
        if len(self._slots) == self._start:
            return np.zeros(count)
        followed = min(max(_MOST_EVENTS // len(self._slots), _FEWEST_FOLLOWED), FOLLOWED_SHAPES)
        spaced = np.linspace(0, count - 1, min(count, followed)).astype(int)
        extremes = [pick(column) for column in columns.values() for pick in (np.argmin, np.argmax)]
        events = self._peak_events(take(columns, np.array(sorted({*spaced, *extremes}))), weights)
        peaks = self._highest(columns, weights, events)
        if count > followed:
            more = self._peak_events(take(columns, np.argsort(peaks)[-followed:]), weights) - events
            peaks = np.maximum(peaks, self._highest(columns, weights, more)) if more else peaks
        return peaks

    def before(self, columns: Columns, weights: np.ndarray) -> np.ndarray:
        """What is alive when `programs` start."""
        return self._highest(columns, weights, {self._start - 1})

    def _peak_events(self, columns: Columns, weights: np.ndarray) -> set[int]:
        return {
            self._start + int(np.cumsum(blocks[self._slots] * self._signs)[self._start :].argmax())
            for blocks in self._sizes.blocks_over(columns, weights).T
        }

    def _live(self, event: int) -> np.ndarray:
        """How many tensors of each slot are alive after an event."""
        return np.bincount(self._slots[: event + 1], self._signs[: event + 1], len(self._sizes.kinds))

    def _highest(self, columns: Columns, weights: np.ndarray, events: set[int]) -> np.ndarray:
        live = np.array([self._live(event) for event in events])
        return _highest_sum(self._sizes, live, columns, weights)


def _highest_sum(sizes: SizeSlots, counts: np.ndarray, columns: Columns, weights: np.ndarray) -> np.ndarray:
    """For each shape, the most bytes in any row of `counts`, which says how many tensors there are of each slot."""
    step = max(_CHUNK // len(sizes.expressions.nodes), 1)
    parts = (take(columns, slice(start, start + step)) for start in range(0, len(columns["batch"]), step))
    return np.concatenate([(counts @ sizes.blocks_over(part, weights)).max(0) for part in parts])


def _slot_changes(traced: PreparedTrace, programs: Sequence[PreparedProgram]) -> list[np.ndarray]:
    """For each program, the slot of each allocation counted from 1, and its negative for each free."""
    # With slot numbers for sizes, a replay's record says which slots were live.
    numbers = list(range(1, len(traced.sizes.kinds) + 1))
    live, found = LiveTensors(GivenBlocks(), len(numbers)), []
    for program in programs:
        record = live.run(program, {}, numbers)
        held = record.held
        changes = [
            -change.bytes if isinstance(change, Resident) else held[change] if change >= 0 else -held[~change]
            for change in record.changes
        ]
        found.append(np.array([change for change in changes if change], np.int64))
    return found
