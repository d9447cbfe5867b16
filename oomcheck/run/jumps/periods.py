"""Which hits of a periodic test, such as `step % 500 == 0`, a jump has to land on."""

import math
from collections.abc import Hashable, Set
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from oomcheck.run.batches.feeds import Feed, SurveyedFeed
from oomcheck.run.batches.records import LARGE_RECORD
from oomcheck.run.jumps.cycles import Counts, Progress
from oomcheck.run.steps import Ran, Steps
from oomcheck.trace.symbols import weight
from oomcheck.tracing.variables.paths import Path


class Emptying(NamedTuple):
    """A periodic test that empties lists of tensors. Over a whole period they gain nothing."""

    cycles: int
    """The cycles until its next hit."""
    period: int
    lists: frozenset[Path]
    piles: frozenset[str]

    def trimmed(self, room: int) -> int:
        """The longest jump that ends no earlier in a period than it starts, since a list can only be lengthened."""
        rest = room % self.period
        return room if rest < self.cycles else room - rest + max(self.cycles - 2, 0)

    def gained(self, cycles: int) -> int:
        """How many cycles' worth the lists gain over a jump."""
        return cycles % self.period if cycles % self.period < self.cycles else 0


@dataclass
class Periodic:
    """What the hits of one test have shown."""

    hits: int = 0
    quiet: int = 0
    """The latest hits that changed none of the user's counters and left no tensor behind."""
    latest: int = 0
    """The steps of the run at the latest one."""
    steps_apart: float = math.inf
    """The steps from one hit to the next, as the innermost loop has foreseen them."""
    alive: int = -1
    """The tensors that had outlived their steps when a hit last added to them."""
    peak_halfway: int = 0
    does_more: bool = False
    """Whether a hit has made more tensors than the cycle before it."""
    has_more_steps: bool = False
    """Whether those were of further steps, as in an evaluation, which has batches of its own."""
    heaviest_batch: int = 0
    highest_pile: int = 0
    usual: Counts | None = None
    """The cycle before the latest hit."""
    set_back: dict[Path, float] = field(default_factory=dict)
    """The rising variables that fell at the latest hit, each with the cycles' worth that it lost."""
    freed: frozenset[str] = frozenset()
    """The piles that it made smaller."""

    def note_hit(self, steps: Steps, progress: Progress, carried: Set[Hashable], *, changed_counter: bool) -> None:
        """Takes the latest cycle, which hit. What a jump has `carried` by itself needs no landing."""
        self.hits, self.latest = self.hits + 1, steps.count
        self.quiet = 0 if changed_counter else self.quiet + 1
        self.usual, self.highest_pile = progress.cycles[0], max(self.highest_pile, steps.piled)
        self.freed = frozenset()
        self.note_work(steps, progress, carried)

    def note_work(self, steps: Steps, progress: Progress, carried: Set[Hashable]) -> None:
        """Takes the cycle that hit, and then the next, since a step is counted only when another begins."""
        cycle = progress.cycles[-1]
        if self.usual and cycle.alive > self.usual.alive and steps.alive > self.alive:
            grown = {name for name, gain in progress.gains.items() if gain > 0}
            self.quiet, self.alive = self.quiet if grown & carried else 0, steps.alive
        self.freed |= {name for name, gain in progress.gains.items() if gain < 0}
        if self.usual and cycle.tensors > self.usual.tensors:
            self.does_more, self.has_more_steps = True, self.has_more_steps or cycle.steps > self.usual.steps
            self.note_batches(steps, cycle)

    def note_batches(self, steps: Steps, cycle: Counts) -> None:
        """Counts the batches of the latest cycle as met by a hit."""
        latest = islice((each for each in reversed(steps.timeline) if isinstance(each, Ran)), cycle.entries)
        weights = (math.prod(each.fed.shape.values()) for each in latest if each.fed)
        self.heaviest_batch = max([self.heaviest_batch, *weights])

    def until_higher_pile(self, first: float, period: float, piled: int, rate: int, slack: float) -> float:
        """The cycles until a hit that does more, and meets a pile that is by `slack` higher than at any before it.

        The next hit comes in cycle `first`.
        """
        if not self.does_more or self.freed or rate <= 0:
            return math.inf
        missing = (self.highest_pile + slack - piled) / rate
        return first + max(math.ceil((missing - first) / period), 0) * period

    def until_heavier_batch(self, first: float, period: float, feed: Feed, rate: int) -> float:
        """The cycles until a hit that does more, and meets a heavier batch than any hit before it.

        The feed is asked for that batch, since a thrifty one would give a usual batch there.
        """
        if not self.does_more or self.has_more_steps or not (isinstance(feed, SurveyedFeed) and feed.epoch.varies):
            return math.inf
        start, listed = feed.next_place - len(feed.waiting), feed.epoch.listed
        cycles = np.arange(first, (listed - start) // rate + 1, period)
        places = start + (cycles.astype(int)[:, None] - 1) * rate + np.arange(rate)
        weights = weight(feed.epoch.shapes)[places.clip(0, listed - 1)].max(1, initial=0)
        heavier = np.flatnonzero(weights > self.heaviest_batch * LARGE_RECORD)[:1]
        feed.wanted.update(places[heavier].ravel().tolist())
        return min(cycles[heavier].tolist(), default=math.inf)
