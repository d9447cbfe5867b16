"""One job with one set of batches on one card, and the replays that decide its verdict."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from oomcheck.allocator import CachingAllocator, SegmentListener, parse_settings
from oomcheck.analysis.replay.live_tensors import LiveTensors
from oomcheck.analysis.replay.prepared_trace import PreparedTrace
from oomcheck.analysis.replay.sequence import Replay, Stop, replay
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.analysis.schedule.batch_peaks import BatchPeaks, estimate_peaks
from oomcheck.analysis.schedule.batch_table import HORIZON, BatchTable, Datasets, make_table
from oomcheck.analysis.schedule.planner import Planner, StepSequence
from oomcheck.analysis.schedule.trace_coverage import Coverage, cover, heaviest
from oomcheck.analysis.trace_set import TraceSet
from oomcheck.config.settings import Settings
from oomcheck.gpus.gpu import Gpu
from oomcheck.result import Verdict
from oomcheck.trace.evaluate import shape_at
from oomcheck.trace.format import Certainty, Shape


def full_room(gpu: Gpu) -> int:
    return max(gpu.capacity_bytes - gpu.overhead_bytes, 0)


def safe_room(gpu: Gpu) -> int:
    return max(full_room(gpu) - gpu.margin_bytes, 0)


@dataclass(eq=False)
class Case:
    settings: Settings
    gpu: Gpu
    datasets: Datasets
    trace_set: TraceSet
    tick: Callable[[int, int], None]
    _replays: dict[tuple[StepSequence, int, int | None], Replay] = field(default_factory=dict, init=False)
    _peaks: dict[tuple[StepSequence, int, int], int | None] = field(default_factory=dict, init=False)

    @cached_property
    def verdict(self) -> Verdict:
        if self.stop is None:
            return "fits" if not self.doubts and self.survives() else "tight"
        return "tight" if Certainty.ELASTIC in self.certainties and self.passes(full_room(self.gpu), [-1]) else "oom"

    @cached_property
    def stop(self) -> Stop | None:
        """The first allocation that fails on the whole card."""
        room = full_room(self.gpu)
        stops = [stop for run in self.runs if (stop := self.replayed(run, room).stop)]
        if not stops and self.other_orders:
            return self.replayed(self.other_orders, room).stop
        return min(stops, key=_lateness, default=None)

    def survives(self, card: Gpu | None = None) -> bool:
        """Whether the verdict is `fits` but for doubts. On another `card`, the job keeps the kernels of its own."""
        card = card or self.gpu
        return self.keeps_margin(card) and self.passes(full_room(card), [0], card)

    def keeps_margin(self, card: Gpu | None = None) -> bool:
        """Nearly always the same as `survives`, but more room can make for a layout that fragments."""
        card = card or self.gpu
        return self.passes(safe_room(card), [1, 0] if self.spread > 1 else [0], card)

    def passes(self, room: int, leans: list[int], card: Gpu | None = None) -> bool:
        if self.weights.growth[self.batch_table.training.rows[:: self.batch_table.ranks]].sum() > 2 * room:
            return False
        early = self.other_orders
        if early and any(self._peak(early, room, lean, card) is None for lean in leans):
            return False
        return all(self._peak(run, room, lean, card) is not None for run in self.runs for lean in leans)

    @property
    def surviving_peak(self) -> int:
        """`reported.allocated` of a case that survives, without the records."""
        return max(self._peak(run, full_room(self.gpu), 0, None) or 0 for run in self.runs)

    def _peak(self, sequence: StepSequence, room: int, lean: int, card: Gpu | None) -> int | None:
        """The allocated peak of the run itself, or None if an allocation fails."""
        key, steps = (sequence, lean, room), sequence.steps
        if key not in self._peaks:
            like, peaks = self.memory(room, card).allocator, None
            if key not in self._replays:
                peaks = self.trace_set.native.peaks(steps, like, self.scratch(lean), self.tick)
            if peaks is None:
                replayed = self.replayed(sequence, room, lean, card)
                self._peaks[key] = None if replayed.stop else replayed.allocated
            elif len(peaks) < len(steps):
                self._peaks[key] = None
            else:
                self._peaks[key] = max(peak for peak, step in zip(peaks, steps, strict=True) if step.where.in_run)
        return self._peaks[key]

    def replayed(self, sequence: StepSequence, room: int | None, lean: int = 0, card: Gpu | None = None) -> Replay:
        """A room of None is a card without limit."""
        if (sequence, lean, room) not in self._replays:
            self._replays[sequence, lean, room] = self._alike(sequence, lean, room) or replay(
                sequence.steps, self.memory(room, card), self.scratch(lean), self.tick
            )
        return self._replays[sequence, lean, room]

    def _alike(self, sequence: StepSequence, lean: int, room: int | None) -> Replay | None:
        """A replay that never met its own limit, and would not have met this one."""
        if Certainty.TRIAL in self.certainties or self.settings.gpu.memory_fraction or "fraction" in self._allocator:
            return None
        for (other, other_lean, _), replayed in self._replays.items():
            untroubled = other is sequence and other_lean == lean and not replayed.memory.allocator.retries
            if untroubled and (room is None or replayed.most_reserved <= room):
                return replayed
        return None

    @property
    def _allocator(self) -> str:
        return self.settings.gpu.allocator

    def memory(self, room: int | None, card: Gpu | None = None, listener: SegmentListener | None = None) -> LiveTensors:
        card = card or self.gpu
        settings = parse_settings(self._allocator, self.settings.gpu.memory_fraction)
        return LiveTensors(CachingAllocator(room, settings, card.capacity_bytes, listener), full_room(card))

    def usable(self, room: int) -> int:
        """What the allocator may take of this room, given the memory fraction."""
        return min(room, self.memory(room).allocator.allowed or room)

    @property
    def reported_room(self) -> int | None:
        """The card on which the peaks are given."""
        return None if self.stop else full_room(self.gpu)

    @property
    def reported_run(self) -> StepSequence:
        return max(self.runs, key=lambda run: self.replayed(run, self.reported_room).allocated)

    @property
    def reported(self) -> Replay:
        return self.replayed(self.reported_run, self.reported_room)

    def scratch(self, lean: int = 0) -> Scratch:
        return Scratch(self.settings.gpu.cudnn_scratch_scale, lean)

    def estimate(self) -> float:
        """About the room that `survives` needs, without fragmentation. It takes no replay and one trace at most."""
        batch_table = self._given_table
        traced = self.trace_at(self._heaviest_shape)
        held = np.where(traced.holds_over(batch_table.shapes), 0, -1)
        coverage = Coverage(batch_table.shapes, [traced], held, np.zeros(len(held), bool), [])
        weights = estimate_peaks(batch_table, coverage, self.scratch(1), self.settings.training.gradient_accumulation)
        return _highest(batch_table, weights, HORIZON if self.endless else batch_table.run_steps)

    def anticipate(self) -> None:
        """Starts on the trace that `estimate` needs."""
        self.trace_set.anticipate(self.settings, self.gpu, self._heaviest_shape)

    @property
    def _heaviest_shape(self) -> Shape:
        batch_table = self._given_table
        rows = np.concatenate([batch_table.training.rows, batch_table.training.worst_rows])
        return shape_at(batch_table.shapes, heaviest(batch_table.shapes, rows))

    @property
    def bound(self) -> float:
        """The highest allocated peak of any batch, with no allocator."""
        return _highest(self.batch_table, self.weights, self.batch_table.run_steps)

    def trace_at(self, shape: Shape) -> PreparedTrace:
        return self.trace_set.at(self.settings, self.gpu, shape)

    @cached_property
    def _given_table(self) -> BatchTable:
        return make_table(self.settings, self.datasets)

    @cached_property
    def coverage(self) -> Coverage:
        return cover(self._given_table.shapes, self.trace_at)

    @cached_property
    def weights(self) -> BatchPeaks:
        return estimate_peaks(
            self._given_table, self.coverage, self.scratch(), self.settings.training.gradient_accumulation
        )

    @property
    def endless(self) -> bool:
        return self.settings.data is None and self.settings.training.max_steps is None

    @cached_property
    def batch_table(self) -> BatchTable:
        """A run with no set end that leaks is followed until the leak has filled the card."""
        batch_table, row = self._given_table, self._given_table.training.rows[0]
        growth, peak = self.weights.growth[row], self.weights.training[row]
        if not self.endless or peak + growth * HORIZON <= self.usable(safe_room(self.gpu)) or not growth:
            return batch_table
        steps = math.ceil(max(self.usable(full_room(self.gpu)) - peak, 0) / growth * 1.01) + 2 * batch_table.run_steps
        return batch_table.lasting(min(steps, HORIZON))

    @cached_property
    def _planner(self) -> Planner:
        rooms = [self.usable(full_room(self.gpu)), self.usable(safe_room(self.gpu))]
        return Planner(self.settings, self.batch_table, self.coverage, self.weights, rooms)

    @cached_property
    def runs(self) -> list[StepSequence]:
        return self._planner.runs()

    @cached_property
    def other_orders(self) -> StepSequence | None:
        return self._planner.other_orders()

    @cached_property
    def certainties(self) -> set[int]:
        """The kinds of size that the replay holds."""
        found = {certainty for traced in self.coverage.traces for certainty in traced.sizes.certainties}
        return found if self.settings.gpu.cudnn_scratch_scale else {Certainty.EXACT}

    @property
    def spread(self) -> float:
        estimated = Certainty.ESTIMATE in self.certainties
        return max(traced.sizes.spread for traced in self.coverage.traces) if estimated else 1

    @cached_property
    def doubts(self) -> list[str]:
        of_traces = [doubt for traced in self.coverage.traces for doubt in traced.trace.doubts]
        of_data = [doubt for samples in self.datasets if samples for doubt in samples.doubts]
        return list(dict.fromkeys([*of_traces, *of_data]))


def _lateness(stop: Stop) -> float:
    where = stop.where
    return -1 if where.kind == "setup" else math.inf if where.position is None else where.position


def _highest(batch_table: BatchTable, weights: BatchPeaks, steps: int) -> float:
    leaked = weights.growth[batch_table.training.rows].mean() * (steps - 1)
    training = weights.training[np.concatenate([batch_table.training.rows, batch_table.training.worst_rows])]
    return float(max(training.max(), weights.evaluation.max(initial=0)) + leaked)
