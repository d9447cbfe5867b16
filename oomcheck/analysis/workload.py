"""A job on a card, as the analysis sees it: a run to replay, and the knobs that searches and remedies may turn."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from oomcheck.allocator import CachingAllocator, parse_settings
from oomcheck.allocator.settings import AllocatorSettings
from oomcheck.analysis.replay.native import NativeReplay
from oomcheck.analysis.replay.sequence import Stop
from oomcheck.analysis.replay.size_slots import Lean, Scratch
from oomcheck.analysis.schedule.run import ScheduledRun
from oomcheck.config.settings import GpuSettings
from oomcheck.data import Chance
from oomcheck.gpus import has_expandable_segments
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import Guess
from oomcheck.result import Loop, Run
from oomcheck.trace.evaluate import Expressions, as_columns
from oomcheck.trace.format import Trace

AnyWorkload = TypeVar("AnyWorkload", bound="Workload")


def full_room(gpu: Gpu) -> int:
    return max(gpu.capacity_bytes - gpu.overhead_bytes, 0)


def safe_room(gpu: Gpu) -> int:
    """What is left with the margin unused, and each estimate of the card's at its high end."""
    return max(full_room(gpu) - gpu.margin_bytes - gpu.uncertain_bytes, 0)


class Workload(ABC):
    gpu: Gpu
    gpu_settings: GpuSettings
    allows_doubts = False
    native: NativeReplay
    """The replay in C, shared by the workloads that share traces."""

    @property
    @abstractmethod
    def run(self) -> ScheduledRun:
        """Traces the job if need be, and so may raise TraceError."""

    @abstractmethod
    def estimate(self) -> float:
        """About the room that the run needs, without fragmentation. It aims searches, so it takes one trace at most."""

    @abstractmethod
    def describe(self, replayed_steps: int) -> Run: ...

    @property
    @abstractmethod
    def batch_size(self) -> int: ...

    @property
    @abstractmethod
    def largest_batch_size(self) -> int:
        """Where a search for the batch size ends."""

    @abstractmethod
    def with_batch_size(self: AnyWorkload, size: int) -> AnyWorkload: ...

    @abstractmethod
    def cards_with_room(self, least_gain: float) -> Iterator[Gpu]:
        """The catalogue's cards that may be enough, smallest first. Each is larger than the last by `least_gain`."""

    @property
    @abstractmethod
    def epochs(self) -> int | None:
        """The number of epochs, or None if the loop has none."""

    @property
    def guesses(self) -> list[Guess]:
        """The guesses of the traces, and of whatever else the workload has read."""
        return [*(guess for traced in self.run.traces for guess in traced.trace.guesses), *self._risks()]

    def _risks(self) -> list[Guess]:
        """The guesses of the traces' risks, each with the most bytes that it could add at any step."""
        found: dict[Guess, float] = {}
        for traced in (traced for traced in self.run.traces if traced.trace.risks):
            steps = (step for sequence in self.run.sequences for step in sequence.steps)
            shapes = [step.shape for step in steps if step.prepared.traced is traced] or [traced.trace.example]
            columns = as_columns([{name: shape[name] for name in traced.trace.example} for shape in shapes])
            sizes = Expressions(traced.trace.nodes, [risk.size for risk in traced.trace.risks]).over(columns)
            for risk, size in zip(traced.trace.risks, sizes.max(1), strict=True):
                found[risk.guess] = max(found.get(risk.guess, 0), size)
        return [guess._replace(most_bytes=int(size)) for guess, size in found.items()]

    def at_least(self: AnyWorkload) -> AnyWorkload | None:
        """The same job with the low end of each size that is known only by its bounds."""
        return None

    @property
    def known_traces(self) -> list[Trace]:
        """The traces that have been made so far. Asking makes none."""
        return []

    @property
    def loop(self) -> Loop | None:
        """What was seen of a loop that is not our own."""
        return None

    def loop_summary(self, weights: str) -> list[str]:
        """The loop in two or three lines, so that the user can tell whether it is theirs. `weights` is their dtype."""
        return []

    @property
    def lengths(self) -> Mapping[str, np.ndarray]:
        """The lengths in each dim that varies."""
        return {}

    def sharpened(self: AnyWorkload) -> AnyWorkload | None:
        """For a run that fails: the same one with more traces, if rounding could put the blame on the wrong batch."""
        return None

    def chance_of_failure(self, stop: Stop | None, *, certain: bool) -> Chance | None:
        """The chance of meeting a batch that is too large. None where the order is fixed, or it is not known."""
        return None

    @property
    def own_allocator(self) -> str | None:
        """The allocator's settings, if the job's code sets them."""
        return next((trace.allocator for trace in self.known_traces if trace.allocator is not None), None)

    @property
    def allocator(self) -> AllocatorSettings:
        """The allocator's settings. What the job's code sets wins, so they are final only once it has been traced."""
        text = self.own_allocator
        fractions = (trace.memory_fraction for trace in self.known_traces if trace.memory_fraction is not None)
        given = parse_settings(
            self.gpu_settings.allocator if text is None else text,
            min(fractions, default=self.gpu_settings.memory_fraction),
        )
        return given if has_expandable_segments(self.gpu) else replace(given, expandable_segments=False)

    @property
    def scratch_scale(self) -> float:
        return self.gpu_settings.cudnn_scratch_scale

    def scratch(self, lean: Lean = Lean.EXPECTED) -> Scratch:
        return Scratch(self.scratch_scale, lean)

    def usable(self, room: int) -> int:
        """What the allocator may take of this room, given the memory fraction."""
        allowed = CachingAllocator(room, self.allocator, self.gpu.least_capacity_bytes).allowed
        return room if allowed is None else min(room, allowed)

    @property
    def rooms(self) -> tuple[int, int]:
        """What the job may take of its card, without the margin and with it."""
        return self.usable(full_room(self.gpu)), self.usable(safe_room(self.gpu))
