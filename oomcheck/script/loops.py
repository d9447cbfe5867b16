"""The script's own `for` loops, as counters that have an end and can really be moved on."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

_LONG = 4
"""A shorter list is not worth following."""


class Loop:
    """Iterates a range, or a list that holds the batches themselves."""

    def __init__(self, items: range | list[Any] | tuple[Any, ...], loops: "Loops") -> None:
        self.items, self._loops, self.index = items, loops, 0
        self.updates_at_start = 0
        """How many updates had been traced when the present iteration began."""
        self.feed_at_start: object = None

    @property
    def remaining(self) -> int:
        return len(self.items) - self.index

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        self._loops.active.append(self)
        try:
            while True:
                self._loops.iteration_starts(self)
                self._loops.on_iteration(self)
                if self.remaining <= 0:
                    return
                self.index += 1
                yield self.items[self.index - 1]
        finally:
            self._loops.active.remove(self)


class Loops:
    def __init__(self, iteration_starts: Callable[[Loop], None]) -> None:
        self.iteration_starts = iteration_starts
        self.on_iteration: Callable[[Loop], None] = lambda loop: None
        self.active: list[Loop] = []

    def follow(self, iterable: Any) -> Any:
        """The iterable itself, or one that gives the same items and that the pacer can move on."""
        inner = getattr(iterable, "__dict__", {}).get("iterable")
        if type(inner) in (range, list) and type(iterable).__module__.startswith("tqdm"):
            iterable.iterable = self.follow(inner)
        elif type(iterable) in (range, list, tuple) and iterable[1 if type(iterable) is range else _LONG :]:
            return Loop(iterable, self)
        return iterable

    def snapshot(self) -> dict[Loop, int]:
        return {loop: loop.index for loop in self.active}


def loop_rates(snapshots: list[dict[Loop, int]]) -> dict[Loop, int]:
    """The loops that moved on alike between each of these snapshots and the next."""
    rates = {}
    for loop in snapshots[-1]:
        if all(loop in snapshot for snapshot in snapshots):
            changes = {later[loop] - earlier[loop] for earlier, later in itertools.pairwise(snapshots)}
            if len(changes) == 1 and min(changes) > 0:
                rates[loop] = min(changes)
    return rates
