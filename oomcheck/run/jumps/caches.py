"""Bounds a pile that gains a tensor at each landing and none after it, as a cache by a rising length does.

The skipped steps would have added theirs too, at a rate that no landing shows.
"""

from collections import Counter
from collections.abc import Mapping

from oomcheck.run.steps import PileSize


class Caches:
    def __init__(self) -> None:
        self.most_bytes = 0
        """What the skipped steps may have added to all such piles."""
        self._first: tuple[Mapping[str, PileSize], int] | None = None
        """The piles at the first jump, and the steps that had made them."""
        self._before: Mapping[str, PileSize] = {}
        self._skipped = 0
        self._refilled = Counter[str]()
        """For each pile that the latest landing added to, the steps that were skipped before it."""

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
            self.most_bytes += int(added * kept[name].bytes / kept[name].tensors)
        self._refilled = Counter({name: 0 if name in self._refilled else self._skipped for name in grown})
