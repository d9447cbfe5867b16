"""A replay in C, which is some thirty times as fast.

It is built at installation if there is a compiler. Without it, and for what it does not cover, the replay in Python
gives the same answers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from oomcheck.allocator import CachingAllocator
from oomcheck.allocator.settings import AllocatorSettings
from oomcheck.analysis.replay.live_tensors import Lane
from oomcheck.analysis.replay.prepared_trace import FREE_EARLIER, PreparedProgram, PreparedTrace
from oomcheck.analysis.replay.sequence import RunStep
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.trace.evaluate import as_columns
from oomcheck.trace.format import Certainty

try:
    from oomcheck.analysis.replay.native import loop

    BUILT = True
except ImportError:
    BUILT = False

_LARGEST_CARD = 2**46
"""Far above any real one, and far below where floats stop being exact or addresses overflow."""
_STEPS_AT_ONCE = 256


class StepOutcome(NamedTuple):
    failed: int
    """The tensor that could not be allocated, or -1."""
    peak_allocated: int
    peak_reserved: int
    retries: int
    allocated: int
    reserved: int
    taken: int
    """What the driver has handed out, in whole pages."""
    blocks: bytes
    """The size of each tensor's block, as int64, if that was asked for."""


class _Packed(NamedTuple):
    events: bytes
    survivors: bytes


class NativeReplay:
    """Keeps the programs that it has met in the form that the loop reads."""

    def __init__(self) -> None:
        self._packed: dict[PreparedProgram, _Packed] = {}
        self._names: dict[str, int] = {}
        self._traces: dict[PreparedTrace, int] = {}

    def outcomes(
        self,
        steps: Sequence[RunStep],
        like: CachingAllocator,
        scratch: Scratch,
        tick: Callable[[int, int], None],
        *,
        with_blocks: bool = False,
    ) -> list[StepOutcome] | None:
        """The outcome of each step, ending with the first that fails, or None if C does not cover this replay."""
        settings, total = like.settings, like.device_total
        covered = replace(settings, expandable_segments=False, memory_fraction=None) == AllocatorSettings()
        if not (BUILT and covered) or total is None or total > _LARGEST_CARD:
            return None
        traces = {step.prepared.traced for step in steps}
        if any(Certainty.TRIAL in traced.sizes.certainties for traced in traces):
            return None
        rows = loop.replay(
            self._steps(steps, scratch, tick),
            _LARGEST_CARD if like.capacity is None else like.capacity,
            -1 if like.allowed is None else like.allowed,
            total,
            settings.large_segment_size,
            settings.expandable_segments,
            with_blocks,
        )
        outcomes = list(map(StepOutcome._make, rows))
        return None if like.capacity is None and outcomes[-1].failed >= 0 else outcomes

    def _steps(
        self, steps: Sequence[RunStep], scratch: Scratch, tick: Callable[[int, int], None]
    ) -> Iterator[tuple[bytes, bytes, bytes, int, int, bool]]:
        for start in range(0, len(steps), _STEPS_AT_ONCE):
            tick(start, len(steps))
            some = steps[start : start + _STEPS_AT_ONCE]
            for (prepared, _, where, *_), sizes in zip(some, _sizes(some, scratch), strict=True):
                number = self._traces.setdefault(prepared.traced, len(self._traces))
                yield *self._pack(prepared), sizes, len(prepared.program.tensors), number, where.lane is Lane.EVALUATION

    def _pack(self, prepared: PreparedProgram) -> _Packed:
        if prepared not in self._packed:
            program = prepared.program
            events = np.fromiter(chain.from_iterable(prepared.events), np.int64).reshape(-1, 4)
            earlier, frees = np.array([self._name(name) for name in program.earlier]), events[:, 0] == FREE_EARLIER
            events[frees, 1] = earlier[events[frees, 1]]
            survivors = [(index, self._name(name), transient) for index, name, transient in program.survivors]
            self._packed[prepared] = _Packed(events.tobytes(), np.array(survivors, np.int64).tobytes())
        return self._packed[prepared]

    def _name(self, name: str) -> int:
        return self._names.setdefault(name, len(self._names))


def _sizes(steps: Sequence[RunStep], scratch: Scratch) -> list[bytes]:
    """Each step's slot sizes, as int64. Steps with the same trace and symbols are worked out together."""
    groups: dict[tuple[PreparedTrace, int], list[int]] = {}
    for index, step in enumerate(steps):
        groups.setdefault((step.prepared.traced, len(step.shape)), []).append(index)
    found = [b""] * len(steps)
    for (traced, _), indices in groups.items():
        table = traced.sizes.over(as_columns([steps[index].shape for index in indices]), scratch)
        for index, sizes in zip(indices, np.minimum(table, 2 * _LARGEST_CARD).T.astype(np.int64), strict=True):
            found[index] = sizes.tobytes()
    return found
