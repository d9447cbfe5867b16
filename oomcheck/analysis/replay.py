"""Takes a list of steps through the allocator, with the cache carried from each to the next."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from oomcheck.allocator import CachingAllocator, OutOfMemory
from oomcheck.analysis.memory import Memory, Record
from oomcheck.analysis.sizes import Scratch
from oomcheck.analysis.traced import ALLOCATE, Script, Traced
from oomcheck.tracing.trace import Program, Shape, Survivor, Tensor

_BALLAST_PIECES = 32


class Place(NamedTuple):
    """Where in the run a step is."""

    kind: Literal["setup", "training", "evaluation"]
    shape: Shape
    """The batch's own, which may be below the one replayed."""
    rank: int = 0
    position: int | None = None
    """The index of the training step, or of the one that the evaluation follows. None in another order of the data."""
    batch: int = 0
    """The index of an evaluation batch; in another order, that of the worst possible batch."""

    @property
    def in_run(self) -> bool:
        return self.kind == "setup" or self.position is not None


class Visit(NamedTuple):
    script: Script
    shape: Shape
    place: Place
    leaked: float = 0
    """What the steps skipped before this one left behind."""


class Point(NamedTuple):
    place: Place
    allocated: int
    reserved: int


class Stop(NamedTuple):
    place: Place
    record: Record
    error: OutOfMemory


@dataclass(eq=False)
class Outcome:
    """The peaks and points are those of the run itself, without the batches of other orders."""

    memory: Memory
    allocated: int = 0
    reserved: int = 0
    peak: tuple[Place, Record] | None = None
    points: list[Point] = field(default_factory=list)
    other_orders: list[tuple[Point, Record]] = field(default_factory=list)
    stop: Stop | None = None
    most_reserved: int = 0
    """With the batches of other orders."""


def replay(
    visits: Sequence[Visit],
    memory: Memory,
    scratch: Scratch,
    tick: Callable[[int, int], None] = lambda done, total: None,
) -> Outcome:
    outcome, allocator = Outcome(memory), memory.allocator
    seen: dict[Hashable, int] = {}
    sizes: list[int] = []
    previous, owed, index = None, 0.0, 0
    while index < len(visits):
        tick(index, len(visits))
        visit = visits[index]
        if previous is None or previous.shape != visit.shape or previous.script.traced is not visit.script.traced:
            sizes = visit.script.traced.sizes.at(visit.shape, scratch)
            seen.clear()
        elif not visit.script.traced.trace.growth:
            state = memory.state()
            earlier, seen[state] = seen.get(state), index
            if earlier is not None and (skipped := _repeats(visits, earlier, index)):
                index += skipped
                seen.clear()
                outcome.points += [outcome.points[-1]._replace(place=visits[index - 1].place)]
                continue
        allocator.peak_allocated, allocator.peak_reserved = allocator.allocated, allocator.reserved
        try:
            owed = _add_ballast(memory, visit, owed + visit.leaked)
            record = memory.run(visit.script, visit.shape, sizes, _lane(visit.place))
        except OutOfMemory as error:
            assert memory.latest
            outcome.stop = Stop(visit.place, memory.latest, error.with_traceback(None))
            break
        _take_down(outcome, allocator, visit.place, record)
        previous, index = visit, index + 1
    return outcome


def _lane(place: Place) -> str:
    return "evaluation" if place.kind == "evaluation" else "training"


def _take_down(outcome: Outcome, allocator: CachingAllocator, place: Place, record: Record) -> None:
    point = Point(place, allocator.peak_allocated, allocator.peak_reserved)
    outcome.most_reserved = max(outcome.most_reserved, point.reserved)
    if not place.in_run:
        outcome.other_orders.append((point, record))
        return
    outcome.points.append(point)
    outcome.reserved = max(outcome.reserved, point.reserved)
    if point.allocated > outcome.allocated or outcome.peak is None:
        outcome.allocated, outcome.peak = point.allocated, (place, record)
        outcome.memory.watched = record


def _repeats(visits: Sequence[Visit], earlier: int, index: int) -> int:
    """The memory is now as it was before `earlier`. Gives how many visits only repeat those since, in whole rounds."""
    period, end = index - earlier, index
    while end < len(visits) and _same(visits[end], visits[end - period]):
        end += 1
    return (end - index) // period * period


def _same(a: Visit, b: Visit) -> bool:
    return a.script is b.script and a.shape == b.shape and a.place.in_run and b.place.in_run


def _add_ballast(memory: Memory, visit: Visit, owed: float) -> float:
    """Allocates what skipped steps leaked, in a few equal pieces, and returns what is left over for the next time."""
    if owed < 512:
        return owed
    piece = 1 << max(int(owed // _BALLAST_PIECES), 512).bit_length() - 1
    count = int(owed // piece)
    memory.run(_ballast(visit.script.traced, count), visit.shape, [piece], "ballast")
    return owed - count * piece


def _ballast(traced: Traced, count: int) -> Script:
    growth = traced.trace.growth[0] if traced.trace.growth else None
    module, line = (growth.module, growth.line) if growth else ("", "")
    tensor = Tensor(-1, "activations", "forward", module, "kept from earlier steps", line, (), "")
    program = Program(
        [tensor] * count,
        [(ALLOCATE, index) for index in range(count)],
        [],
        [Survivor(index, "ballast", False) for index in range(count)],
    )
    return Script(traced, program, [(ALLOCATE, index, 0, 0) for index in range(count)])
