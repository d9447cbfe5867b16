"""Takes a list of steps through the allocator, with the cache carried from each to the next."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from oomcheck.allocator import OutOfMemory
from oomcheck.analysis.replay.live_tensors import Lane, LiveTensors, StepRecord
from oomcheck.analysis.replay.prepared_trace import PreparedProgram
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.trace.symbols import Shape


class Stage(Enum):
    SETUP = auto()
    TRAINING = auto()
    EVALUATION = auto()


class RunPosition(NamedTuple):
    """Where in the run a step is."""

    kind: Stage
    shape: Shape
    """The batch's own, which may be below the one replayed."""
    rank: int = 0
    position: int | None = None
    """The index of the training step, or of the one that the evaluation follows. None in another order of the data."""
    batch: int = 0
    """The index of an evaluation batch; in another order of the data, the index of the worst possible batch."""

    @property
    def in_run(self) -> bool:
        return self.kind is Stage.SETUP or self.position is not None

    @property
    def lane(self) -> Lane:
        return Lane.EVALUATION if self.kind is Stage.EVALUATION else Lane.TRAINING


class RunStep(NamedTuple):
    prepared: PreparedProgram
    shape: Shape
    where: RunPosition


@dataclass(eq=False)
class StepSequence:
    """The steps of one rank that go through the allocator."""

    rank: int
    steps: list[RunStep] = field(default_factory=list)
    training_steps: int = 0
    """How many of the run's training steps are among them."""
    whole_training: bool = True
    """Whether every training step that is left out only repeats others."""
    whole_evaluation: bool = True
    card: int | None = None
    """Where the rank uses several cards, the one whose part of each step this holds."""


class PeakPoint(NamedTuple):
    where: RunPosition
    allocated: int
    reserved: int
    releases: int = 0
    """The allocator's retries so far. Each gave the cache back to the driver."""


class Stop(NamedTuple):
    where: RunPosition
    record: StepRecord
    error: OutOfMemory


@dataclass(eq=False)
class Replay:
    """What a replay found. The peaks and points are those of the run itself, without the batches of other orders."""

    memory: LiveTensors
    allocated: int = 0
    reserved: int = 0
    peak: tuple[RunPosition, StepRecord] | None = None
    points: list[PeakPoint] = field(default_factory=list)
    other_orders: list[tuple[PeakPoint, StepRecord]] = field(default_factory=list)
    stop: Stop | None = None
    most_reserved: int = 0
    """The reserved peak, counting the batches of other orders too."""


def replay(
    steps: Sequence[RunStep],
    memory: LiveTensors,
    scratch: Scratch,
    tick: Callable[[int, int], None] = lambda done, total: None,
) -> Replay:
    """Runs the steps until one fails. Rounds that are sure to repeat earlier ones are skipped."""
    replayed, allocator = Replay(memory), memory.allocator
    seen: dict[Hashable, int] = {}
    sizes: list[int] = []
    previous, index = None, 0
    while index < len(steps):
        tick(index, len(steps))
        step = steps[index]
        if previous is None or previous.shape != step.shape or previous.prepared.traced is not step.prepared.traced:
            sizes = step.prepared.traced.sizes.at(step.shape, scratch)
            seen.clear()
        elif step.prepared.traced.repeats_itself:
            state = memory.state()
            earlier, seen[state] = seen.get(state), index
            if earlier is not None and (skipped := _repeats(steps, earlier, index)):
                index += skipped
                seen.clear()
                replayed.points += [replayed.points[-1]._replace(where=steps[index - 1].where)]
                continue
        allocator.peak_allocated, allocator.peak_reserved = allocator.allocated, allocator.reserved
        try:
            record = memory.run(step.prepared, step.shape, sizes, step.where.lane)
        except OutOfMemory as error:
            assert memory.latest
            replayed.stop = Stop(step.where, memory.latest, error.with_traceback(None))
            break
        take_down(replayed, step.where, record)
        previous, index = step, index + 1
    return replayed


def take_down(replayed: Replay, where: RunPosition, record: StepRecord) -> None:
    """Notes the peaks of the step that has just run."""
    allocator = replayed.memory.allocator
    point = PeakPoint(where, allocator.peak_allocated, allocator.peak_reserved, allocator.retries)
    replayed.most_reserved = max(replayed.most_reserved, point.reserved)
    if not where.in_run:
        replayed.other_orders.append((point, record))
        return
    replayed.points.append(point)
    replayed.reserved = max(replayed.reserved, point.reserved)
    if point.allocated > replayed.allocated or replayed.peak is None:
        replayed.allocated, replayed.peak = point.allocated, (where, record)
        replayed.memory.watched = record


def _repeats(steps: Sequence[RunStep], earlier: int, index: int) -> int:
    """How many steps from `index` on only repeat those since `earlier`, in whole rounds.

    The memory must be as it was before step `earlier`.
    """
    period, end = index - earlier, index
    while end < len(steps) and _same(steps[end], steps[end - period]):
        end += 1
    return (end - index) // period * period


def _same(a: RunStep, b: RunStep) -> bool:
    return a.prepared is b.prepared and a.shape == b.shape and a.where.in_run and b.where.in_run
