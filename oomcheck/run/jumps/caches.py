"""Bounds what the skipped steps would have added to what grows only now and then, at a rate that no jump knows.

That is a list or a dict of results, or a pile that gains a tensor at each landing and none after it, as a cache by a
rising length does.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from oomcheck.run.steps import PileSize
from oomcheck.tracing.variables.paths import Path


class Gathered(NamedTuple):
    """A container of results at the end of a cycle."""

    length: float
    rise: float
    item_bytes: int


@dataclass
class _Growth:
    """One container in one run of its loop. Times are counted in that loop's iterations."""

    first: Gathered
    first_at: int
    risen: float = 0
    watched: int = 0
    """What it gained in the iterations that really ran, and how many those were."""
    rose_at: int = 0
    has_shrunk: bool = False

    def note(self, now: Gathered, at: int, iterations: int) -> None:
        self.risen, self.watched = self.risen + now.rise, self.watched + iterations
        self.rose_at, self.has_shrunk = at if now.rise > 0 else self.rose_at, self.has_shrunk or now.rise < 0

    def missing_bytes(self, now: Gathered, at: int) -> int:
        """What it lacks of the length that its pace would give it, unless it has stopped growing.

        Landings meet more than their share of its additions, and it may have started full, so the lower pace counts.
        """
        if self.has_shrunk or 2 * self.rose_at < at:
            return 0
        pace = min(self.first.length / self.first_at, self.risen / self.watched)
        return int(max(self.first.length + pace * (at - self.first_at) - now.length, 0) * now.item_bytes)


class Caches:
    def __init__(self) -> None:
        self._piled = self._index = 0
        self._growths: dict[Path, _Growth] = {}
        self._missing: dict[Path, int] = {}
        self._first: tuple[Mapping[str, PileSize], int] | None = None
        """The piles at the first jump, and the steps that had made them."""
        self._before: Mapping[str, PileSize] = {}
        self._skipped = 0
        self._refilled = Counter[str]()
        """For each pile that the latest landing added to, the steps that were skipped before it."""

    @property
    def most_bytes(self) -> int:
        """What the skipped steps may have added. The script may join its results, which takes as much again."""
        return max(2 * sum(self._missing.values()), self._piled)  # a container on the card is a pile too

    def note_cycle(self, at: int, iterations: int, gathered: Mapping[Path, Gathered]) -> None:
        """Takes a cycle of so many iterations, which ends at this one."""
        self._growths, self._index = self._growths if at > self._index else {}, at
        for path, now in gathered.items():
            growth = self._growths.setdefault(path, _Growth(now, at))
            growth.note(now, at, iterations)
            self._missing[path] = growth.missing_bytes(now, at)

    def note_jump(self, kept: Mapping[str, PileSize], steps: int, skipped: int) -> None:
        """Takes a jump over which no pile grew steadily, after so many steps."""
        self._first = self._first or (kept, steps)
        self._before, self._skipped = kept, skipped

    def note_landing(self, kept: Mapping[str, PileSize]) -> None:
        """Bounds what the skipped steps added to each pile that has grown at this landing.

        One addition may be chance. After two in a row, the pile is taken to have kept its pace from the start.
        """
        assert self._first
        first, steps = self._first
        grown = [name for name, pile in kept.items() if pile.tensors > self._before.get(name, pile).tensors]
        for name in (each for each in grown if each in self._refilled):
            rate = (first.get(name, PileSize(1, 0)).tensors + 1) / steps
            added = rate * (self._skipped + self._refilled[name])
            self._piled += int(added * kept[name].bytes / kept[name].tensors)
        self._refilled = Counter({name: 0 if name in self._refilled else self._skipped for name in grown})
