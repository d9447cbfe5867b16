"""A workload, and the replays that decide its verdict."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, NamedTuple

from oomcheck.allocator import CachingAllocator, SegmentListener
from oomcheck.analysis import verdict
from oomcheck.analysis.replay.cards import by_card
from oomcheck.analysis.replay.live_tensors import LiveTensors, StepRecord
from oomcheck.analysis.replay.native.playback import played_back
from oomcheck.analysis.replay.sequence import PeakPoint, Replay, Stage, StepSequence, Stop, replay
from oomcheck.analysis.replay.size_slots import Lean
from oomcheck.analysis.schedule.run import ScheduledRun
from oomcheck.analysis.workload import AnyWorkload, full_room, safe_room
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import Guess
from oomcheck.result import Verdict
from oomcheck.trace.format import Certainty


class _Peaks(NamedTuple):
    allocated: int
    reserved: int


@dataclass(eq=False)
class Case(Generic[AnyWorkload]):
    workload: AnyWorkload
    tick: Callable[[int, int], None]
    cut_short: list[str] = field(default_factory=list, init=False)
    """A sentence for each search from this case that ended at a number which could not be traced."""
    _replays: dict[tuple[StepSequence, Lean, int | None], Replay] = field(default_factory=dict, init=False)
    _peaks: dict[tuple[StepSequence, Lean, int], int | None] = field(default_factory=dict, init=False)
    _calm: dict[tuple[StepSequence, Lean], _Peaks] = field(default_factory=dict, init=False)
    """The peaks of replays that never met their limit, and so go the same way in any room that holds them."""

    @property
    def gpu(self) -> Gpu:
        return self.workload.gpu

    @property
    def run(self) -> ScheduledRun:
        return self.workload.run

    @cached_property
    def sequences(self) -> list[StepSequence]:
        """The run's step sequences, one for each allocator: that is, for each replayed rank and each of its cards."""
        return [part for sequence in self.run.sequences for part in by_card(sequence)]

    @cached_property
    def _other_orders(self) -> list[StepSequence]:
        return by_card(self.run.other_orders) if self.run.other_orders else []

    def instead(self, workload: AnyWorkload) -> "Case[AnyWorkload]":
        """A new case for another workload, which reports its progress in the same way."""
        return Case(workload, self.tick)

    @cached_property
    def verdict(self) -> Verdict:
        return verdict.verdict_of(self)

    @cached_property
    def guesses(self) -> list[Guess]:
        return verdict.guesses_of(self)

    @cached_property
    def doubts(self) -> list[Guess]:
        """The guesses under which the real run may need more than the card has."""
        return verdict.doubts_of(self)

    @cached_property
    def behind_overflow(self) -> list[Guess]:
        """The guesses without which the run might not overflow."""
        return verdict.guesses_behind_overflow(self)

    @cached_property
    def stop(self) -> Stop | None:
        """The first allocation that fails on the whole card."""
        room = full_room(self.gpu)
        stops = [stop for run in self.sequences if (stop := self.replayed(run, room).stop)]
        if not stops:
            return next((stop for run in self._other_orders if (stop := self.replayed(run, room).stop)), None)
        return min(stops, key=_lateness, default=None)

    def survives(self, card: Gpu | None = None) -> bool:
        """Whether the verdict is `fits` but for doubts. On another `card`, the job keeps the kernels of its own."""
        card = card or self.gpu
        return self.keeps_margin(card) and self.passes(full_room(card), [Lean.EXPECTED], card)

    def keeps_margin(self, card: Gpu | None = None) -> bool:
        """Whether the run survives with the margin unused. Rarely it then fails with more room, which fragments."""
        card = card or self.gpu
        return self.passes(safe_room(card), self.leans, card)

    def passes(self, room: int, leans: list[Lean], card: Gpu | None = None) -> bool:
        """Whether no allocation fails in this room, at each lean, in the run or in another order of the data."""
        if any(self._peak(early, room, lean, card) is None for early in self._other_orders for lean in leans):
            return False
        return all(self._peak(run, room, lean, card) is not None for run in self.sequences for lean in leans)

    @property
    def surviving_peak(self) -> int:
        """The same figure as `reported.allocated` for a case that survives, found without making step records."""
        return max(self._peak(run, full_room(self.gpu), Lean.EXPECTED, None) or 0 for run in self.sequences)

    def _peak(self, sequence: StepSequence, room: int, lean: Lean, card: Gpu | None) -> int | None:
        """The allocated peak of the run itself, or None if an allocation fails."""
        key, calm = (sequence, lean, room), self._calm.get((sequence, lean))
        if calm and calm.reserved <= room:
            return calm.allocated
        if key not in self._peaks:
            self._peaks[key] = self._find_peak(sequence, room, lean, card)
        return self._peaks[key]

    def _find_peak(self, sequence: StepSequence, room: int, lean: Lean, card: Gpu | None) -> int | None:
        """Works out `_peak`, by the loop in C unless an earlier replay serves or that loop does not cover the case."""
        like, outcomes = self.memory(room, card).allocator, None
        if not ((sequence, lean, room) in self._replays or self._alike(sequence, lean, room)):
            outcomes = self.workload.native.outcomes(sequence.steps, like, self.workload.scratch(lean), self.tick)
        if outcomes is None:
            replayed = self.replayed(sequence, room, lean, card)
            return None if replayed.stop else replayed.allocated
        if outcomes[-1].failed >= 0:
            return None
        ran = zip(outcomes, sequence.steps, strict=True)
        peak = max(outcome.peak_allocated for outcome, step in ran if step.where.in_run)
        if not outcomes[-1].retries and like.allowed is None:
            self._calm[sequence, lean] = _Peaks(peak, max(outcome.peak_reserved for outcome in outcomes))
        return peak

    def replayed(
        self, sequence: StepSequence, room: int | None, lean: Lean = Lean.EXPECTED, card: Gpu | None = None
    ) -> Replay:
        """The replay of a sequence. A room of None is a card without limit."""
        if (sequence, lean, room) not in self._replays:
            alike = self._alike(sequence, lean, room)
            self._replays[sequence, lean, room] = alike or self._replay(sequence, self.memory(room, card), lean)
        return self._replays[sequence, lean, room]

    def _replay(self, sequence: StepSequence, memory: LiveTensors, lean: Lean) -> Replay:
        steps, like, scratch = sequence.steps, memory.allocator, self.workload.scratch(lean)
        outcomes = self.workload.native.outcomes(steps, like, scratch, self.tick, with_blocks=True)
        return played_back(steps, outcomes, like, scratch) if outcomes else replay(steps, memory, scratch, self.tick)

    def _alike(self, sequence: StepSequence, lean: Lean, room: int | None) -> Replay | None:
        """An earlier replay that serves for this room too: it never met its own limit, and stayed below this one."""
        if Certainty.TRIAL in self.certainties or self.workload.allocator.memory_fraction is not None:
            return None
        for (other, other_lean, _), replayed in self._replays.items():
            untroubled = other is sequence and other_lean == lean and not replayed.memory.allocator.retries
            if untroubled and (room is None or replayed.most_reserved <= room):
                return replayed
        return None

    def memory(self, room: int | None, card: Gpu | None = None, listener: SegmentListener | None = None) -> LiveTensors:
        """An empty allocator with this room and the job's settings, ready for a replay."""
        card = card or self.gpu
        settings = self.workload.allocator
        return LiveTensors(CachingAllocator(room, settings, card.least_capacity_bytes, listener), full_room(card))

    @property
    def reported_room(self) -> int | None:
        """The room in which the reported peaks are found: the whole card, or None (no limit) if the run fails there."""
        return None if self.stop else full_room(self.gpu)

    @property
    def reported_run(self) -> StepSequence:
        """The sequence with the highest allocated peak, which the report describes."""
        return max(self.sequences, key=lambda run: self.replayed(run, self.reported_room).allocated)

    @property
    def reported(self) -> Replay:
        return self.replayed(self.reported_run, self.reported_room)

    @property
    def in_other_orders(self) -> list[tuple[PeakPoint, StepRecord]]:
        """The steps that only another order of the data would make, after the run or in one of their own."""
        own = (self.replayed(run, self.reported_room).other_orders for run in self._other_orders)
        return self.reported.other_orders or [step for steps in own for step in steps]

    @cached_property
    def certainties(self) -> set[int]:
        """The kinds of size that the replay holds."""
        found = {certainty for traced in self.run.traces for certainty in traced.sizes.certainties}
        return found if self.workload.scratch_scale else {Certainty.EXACT}

    @property
    def spread(self) -> float:
        """The most times its estimate that one of cuDNN's buffers may take; 1 if no size is estimated."""
        estimated = Certainty.ESTIMATE in self.certainties
        return max(traced.sizes.spread for traced in self.run.traces) if estimated else 1

    @property
    def leans(self) -> list[Lean]:
        """The sizes of cuDNN's buffers at which a job that fits must survive."""
        return [Lean.HIGH, Lean.EXPECTED] if self.spread > 1 else [Lean.EXPECTED]


def _lateness(stop: Stop) -> float:
    """A key that orders failures: the set-up first, then by step, then those in other orders of the data."""
    where = stop.where
    return -1 if where.kind is Stage.SETUP else math.inf if where.position is None else where.position
