"""What a pass has seen of the script's run so far: the steps that it traced, and the stretches that it skipped."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oomcheck.meta.recorder import Events, RecordedAllocation, made_in
from oomcheck.meta.symbolic.algebra import Expr
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.script.feeds import Fed, Feed
from oomcheck.script.loops import Loop
from oomcheck.trace.format import Action
from oomcheck.tracing.assemble import kind_of
from oomcheck.tracing.counters import Rates, Snapshot, Test

SMALL = 4096
"""Bytes. Logging makes a few scalars now and then, which must not make two steps differ."""

Signature = tuple[tuple[str, int], ...]
Occurrence = tuple[str, int]
"""A kind of allocation, and how many of that kind come before it in its step."""


@dataclass(eq=False)
class TracedStep:
    program: int
    events: Events
    fed: Fed | None
    position: int
    """The training steps of the run before it, skipped ones included."""
    with_gradients: bool
    """Whether its first model was called with gradients on."""
    rows: int = 1
    """The first size of that model's first input, which stands for the batch size where there is no loader."""
    backward: bool = False
    backward_passes: int = 0
    updates: int = 0
    phase: int = 0
    """The training steps since the last update."""
    hits: set[Test] = field(default_factory=set)
    special: bool = False
    """Whether something rare happened in it, so that it cannot stand in for another."""
    reads_content: bool = False
    stretch: "Stretch | None" = None
    guards: list[Expr] = field(default_factory=list)
    """Those that were first met in it."""
    every: int = 0
    """After how many training steps it comes again."""

    @property
    def feed(self) -> Feed | None:
        return self.fed.feed if self.fed else None

    def placed(self) -> dict[Occurrence, RecordedAllocation]:
        seen, placed = Counter[str](), {}
        for allocation in made_in(self.events):
            kind = kind_of(allocation)
            placed[kind, seen[kind]] = allocation
            seen[kind] += 1
        return placed


@dataclass(eq=False)
class Skipped:
    entries: list["Entry"]
    times: int
    feed: Feed | None = None
    first_batch: int = 0
    batches: int = 0
    leak: int = 0
    leaking: Counter[str] = field(default_factory=Counter)
    slopes: dict[Occurrence, Size] = field(default_factory=dict)
    """By how many bytes each allocation that grows does so in one repeat."""
    whole_epochs: bool = False


Entry = TracedStep | Skipped


class Clocks(NamedTuple):
    """Where the script's counters and loops stand at one time."""

    counters: Snapshot
    loops: dict[Loop, int]


@dataclass(eq=False)
class Stretch:
    """Steps in which nothing is known to change: an epoch, an evaluation, or the part of one on one side of a bound."""

    feed: Feed | None
    training: bool
    units: list[list[Entry]] = field(default_factory=list)
    """Each is an update with all that follows it up to the next, or one batch of an evaluation."""
    snapshots: list["Clocks"] = field(default_factory=list)
    template: Skipped | None = None
    """One cycle of its steady state, once that is known."""
    units_in_cycle: int = 1
    rates: tuple[Rates, dict[Loop, int]] = ({}, {})
    """How the counters and the loops move in one cycle."""
    regime: int | None = None
    """Stretches whose cycles allocate alike share one."""


def steps_in(entries: Iterable[Entry]) -> list[TracedStep]:
    """The traced ones."""
    return [entry for entry in entries if isinstance(entry, TracedStep)]


def training_steps_in(entries: Iterable[Entry]) -> int:
    """Skipped ones included."""
    return sum(
        entry.backward if isinstance(entry, TracedStep) else entry.times * training_steps_in(entry.entries)
        for entry in entries
    )


def signature(steps: Sequence[TracedStep]) -> Signature:
    sizes = ((kind_of(each), hint(each.request.size)) for step in steps for each in made_in(step.events))
    return tuple(pair for pair in sizes if pair[1] > SMALL)


def balance(steps: Sequence[TracedStep]) -> tuple[Counter[str], int]:
    """How many more allocations of each kind these steps make than they free, and the bytes of that surplus."""
    counts, sizes = Counter[str](), Counter[str]()
    for action, allocation in (event for step in steps for event in step.events):
        if action != Action.EMPTY_CACHE and (size := hint(allocation.request.size)):
            sign, kind = 1 if action == Action.ALLOCATE else -1, kind_of(allocation)
            counts[kind] += sign
            sizes[kind] += sign * size
    unequal = Counter({kind: count for kind, count in counts.items() if count})
    return unequal, sum(sizes[kind] for kind in unequal)
