"""One job with one set of batches on one card, and the replays that decide its verdict."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from oomcheck.allocator import CachingAllocator, SegmentListener, parse_settings
from oomcheck.analysis.coverage import Coverage, cover, heaviest
from oomcheck.analysis.expressions import shape_at
from oomcheck.analysis.itinerary import Itinerary, Planner
from oomcheck.analysis.library import Library
from oomcheck.analysis.memory import Memory
from oomcheck.analysis.plan import HORIZON, Datasets, Plan, make_plan
from oomcheck.analysis.replay import Outcome, Stop, replay
from oomcheck.analysis.sizes import Scratch
from oomcheck.analysis.traced import Traced
from oomcheck.analysis.weights import Weights, weigh
from oomcheck.config.settings import Settings
from oomcheck.gpus.gpu import Gpu
from oomcheck.result import Verdict
from oomcheck.tracing.trace import Certainty, Shape


def full_room(gpu: Gpu) -> int:
    return max(gpu.capacity_bytes - gpu.overhead_bytes, 0)


def safe_room(gpu: Gpu) -> int:
    return max(full_room(gpu) - gpu.margin_bytes, 0)


@dataclass(eq=False)
class Case:
    settings: Settings
    gpu: Gpu
    datasets: Datasets
    library: Library
    tick: Callable[[int, int], None]
    _outcomes: dict[tuple[Itinerary, int, int | None], Outcome] = field(default_factory=dict, init=False)
    _peaks: dict[tuple[Itinerary, int, int], int | None] = field(default_factory=dict, init=False)

    @cached_property
    def verdict(self) -> Verdict:
        if self.stop is None:
            return "fits" if not self.doubts and self.survives() else "tight"
        return "tight" if Certainty.ELASTIC in self.certainties and self.passes(full_room(self.gpu), [-1]) else "oom"

    @cached_property
    def stop(self) -> Stop | None:
        """The first allocation that fails on the whole card."""
        room = full_room(self.gpu)
        stops = [stop for run in self.runs if (stop := self.outcome(run, room).stop)]
        if not stops and self.other_orders:
            return self.outcome(self.other_orders, room).stop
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
        if self.weights.growth[self.plan.training.rows[:: self.plan.ranks]].sum() > 2 * room:
            return False
        early = self.other_orders
        if early and any(self._peak(early, room, lean, card) is None for lean in leans):
            return False
        return all(self._peak(run, room, lean, card) is not None for run in self.runs for lean in leans)

    @property
    def surviving_peak(self) -> int:
        """`reported.allocated` of a case that survives, without the records."""
        return max(self._peak(run, full_room(self.gpu), 0, None) or 0 for run in self.runs)

    def _peak(self, itinerary: Itinerary, room: int, lean: int, card: Gpu | None) -> int | None:
        """The allocated peak of the run itself, or None if an allocation fails."""
        key, visits = (itinerary, lean, room), itinerary.visits
        if key not in self._peaks:
            like, peaks = self.memory(room, card).allocator, None
            if key not in self._outcomes:
                peaks = self.library.native.peaks(visits, like, self.scratch(lean), self.tick)
            if peaks is None:
                outcome = self.outcome(itinerary, room, lean, card)
                self._peaks[key] = None if outcome.stop else outcome.allocated
            elif len(peaks) < len(visits):
                self._peaks[key] = None
            else:
                self._peaks[key] = max(peak for peak, visit in zip(peaks, visits, strict=True) if visit.place.in_run)
        return self._peaks[key]

    def outcome(self, itinerary: Itinerary, room: int | None, lean: int = 0, card: Gpu | None = None) -> Outcome:
        """A room of None is a card without limit."""
        if (itinerary, lean, room) not in self._outcomes:
            self._outcomes[itinerary, lean, room] = self._alike(itinerary, lean, room) or replay(
                itinerary.visits, self.memory(room, card), self.scratch(lean), self.tick
            )
        return self._outcomes[itinerary, lean, room]

    def _alike(self, itinerary: Itinerary, lean: int, room: int | None) -> Outcome | None:
        """A replay that never met its own limit, and would not have met this one."""
        if Certainty.TRIAL in self.certainties or self.settings.gpu.memory_fraction or "fraction" in self._allocator:
            return None
        for (other, other_lean, _), outcome in self._outcomes.items():
            untroubled = other is itinerary and other_lean == lean and not outcome.memory.allocator.retries
            if untroubled and (room is None or outcome.most_reserved <= room):
                return outcome
        return None

    @property
    def _allocator(self) -> str:
        return self.settings.gpu.allocator

    def memory(self, room: int | None, card: Gpu | None = None, listener: SegmentListener | None = None) -> Memory:
        card = card or self.gpu
        settings = parse_settings(self._allocator, self.settings.gpu.memory_fraction)
        return Memory(CachingAllocator(room, settings, card.capacity_bytes, listener), full_room(card))

    def usable(self, room: int) -> int:
        """What the allocator may take of this room, given the memory fraction."""
        return min(room, self.memory(room).allocator.allowed or room)

    @property
    def reported_room(self) -> int | None:
        """The card on which the peaks are given."""
        return None if self.stop else full_room(self.gpu)

    @property
    def reported_run(self) -> Itinerary:
        return max(self.runs, key=lambda run: self.outcome(run, self.reported_room).allocated)

    @property
    def reported(self) -> Outcome:
        return self.outcome(self.reported_run, self.reported_room)

    def scratch(self, lean: int = 0) -> Scratch:
        return Scratch(self.settings.gpu.cudnn_scratch_scale, lean)

    def estimate(self) -> float:
        """About the room that `survives` needs, without fragmentation. It takes no replay and one trace at most."""
        plan = self._given_plan
        traced = self.trace_at(self._heaviest_shape)
        held = np.where(traced.holds_over(plan.shapes), 0, -1)
        coverage = Coverage(plan.shapes, [traced], held, np.zeros(len(held), bool), [])
        weights = weigh(plan, coverage, self.scratch(1), self.settings.training.gradient_accumulation)
        return _highest(plan, weights, HORIZON if self.endless else plan.run_steps)

    def anticipate(self) -> None:
        """Starts on the trace that `estimate` needs."""
        self.library.anticipate(self.settings, self.gpu, self._heaviest_shape)

    @property
    def _heaviest_shape(self) -> Shape:
        plan = self._given_plan
        rows = np.concatenate([plan.training.rows, plan.training.worst_rows])
        return shape_at(plan.shapes, heaviest(plan.shapes, rows))

    @property
    def bound(self) -> float:
        """The highest allocated peak of any batch, with no allocator."""
        return _highest(self.plan, self.weights, self.plan.run_steps)

    def trace_at(self, shape: Shape) -> Traced:
        return self.library.at(self.settings, self.gpu, shape)

    @cached_property
    def _given_plan(self) -> Plan:
        return make_plan(self.settings, self.datasets)

    @cached_property
    def coverage(self) -> Coverage:
        return cover(self._given_plan.shapes, self.trace_at)

    @cached_property
    def weights(self) -> Weights:
        return weigh(self._given_plan, self.coverage, self.scratch(), self.settings.training.gradient_accumulation)

    @property
    def endless(self) -> bool:
        return self.settings.data is None and self.settings.training.max_steps is None

    @cached_property
    def plan(self) -> Plan:
        """A run with no set end that leaks is followed until the leak has filled the card."""
        plan, row = self._given_plan, self._given_plan.training.rows[0]
        growth, peak = self.weights.growth[row], self.weights.training[row]
        if not self.endless or peak + growth * HORIZON <= self.usable(safe_room(self.gpu)) or not growth:
            return plan
        steps = math.ceil(max(self.usable(full_room(self.gpu)) - peak, 0) / growth * 1.01) + 2 * plan.run_steps
        return plan.lasting(min(steps, HORIZON))

    @cached_property
    def _planner(self) -> Planner:
        rooms = [self.usable(full_room(self.gpu)), self.usable(safe_room(self.gpu))]
        return Planner(self.settings, self.plan, self.coverage, self.weights, rooms)

    @cached_property
    def runs(self) -> list[Itinerary]:
        return self._planner.runs()

    @cached_property
    def other_orders(self) -> Itinerary | None:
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
    place = stop.place
    return -1 if place.kind == "setup" else math.inf if place.position is None else place.position


def _highest(plan: Plan, weights: Weights, steps: int) -> float:
    leaked = weights.growth[plan.training.rows].mean() * (steps - 1)
    training = weights.training[np.concatenate([plan.training.rows, plan.training.worst_rows])]
    return float(max(training.max(), weights.evaluation.max(initial=0)) + leaked)
