"""Writes down the allocations of iterations that are not traced, after the pattern of one that was."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import SymInt

from oomcheck.meta.ledger import Request
from oomcheck.meta.recorder import Events, RecordedAllocation, Recorder, made_in
from oomcheck.meta.symbolic.sizes import Size, hint, round_up, simplest
from oomcheck.trace.format import Action
from oomcheck.tracing.assemble import kind_of

Key = tuple[str, int]
"""A kind of allocation, and how many of that kind come before it in its iteration."""

_SMALL_POOL = 1 << 20
"""Smaller blocks have segments of their own (`kSmallSize`), so one that does not grow cannot fragment the others."""
_FEWEST_COPIES, _MOST_COPIES, _MOST_ALLOCATIONS = 64, 256, 1 << 15
"""The limits on the copies of one loop's iteration.

With more tokens than that allows, the copies are spread evenly over them.
"""


class Iteration:
    def __init__(self, events: Events) -> None:
        self.events, self.made = events, dict[Key, RecordedAllocation]()
        seen = Counter[str]()
        for allocation in made_in(events):
            kind = kind_of(allocation)
            self.made[kind, seen[kind]] = allocation
            seen[kind] += 1


class RoundPattern:
    """The latest iteration, with each free naming what it frees by key and by how many iterations ago that was made."""

    def __init__(self, iterations: Sequence[Iteration]) -> None:
        self._iterations, self._made = iterations, iterations[-1].made
        places = {
            allocation: (key, age)
            for age, iteration in enumerate(reversed(iterations))
            for key, allocation in iteration.made.items()
        }
        events = [event for event in iterations[-1].events if event[0] == Action.EMPTY_CACHE or _bytes(event[1])]
        self._steps: list[tuple[Any, ...]] = [
            (action, *places.get(allocation, (None, 0))) for action, allocation in events
        ]
        self._lives = {key: age for action, key, age in self._steps if action == Action.FREE}
        self.piling = {key for key, allocation in self._made.items() if key not in self._lives and _bytes(allocation)}
        before = iterations[-2].made
        self.growing = {key for key in self._made if key in before and _bytes(before[key]) != _bytes(self._made[key])}
        self.is_steady = (
            self._lives.keys() <= self._made.keys()
            and all(key in before and before[key].freed_in is None for key in self.piling)
            and _modules(iterations[-1]) == _modules(iterations[-2])
        )

    def repeat(self, recorder: Recorder, count: Size) -> "Repeats":
        """Enters `count` more iterations in the record. What is alive now is handed over to the last of them."""
        large = {key for key, allocation in self._made.items() if _bytes(allocation) > _SMALL_POOL}
        kept = self.growing | self.piling | large
        steps = [step for step in self._steps if step[1] in kept or step[0] == Action.EMPTY_CACHE]
        copies = min(hint(count), _MOST_COPIES, max(_FEWEST_COPIES, _MOST_ALLOCATIONS // max(len(kept), 1)))
        history, program = [iteration.made for iteration in self._iterations], len(recorder.programs) - 1
        for _ in range(copies):
            history.append(made := dict[Key, RecordedAllocation]())
            for action, key, age in steps:
                if action == Action.ALLOCATE:
                    made[key] = twin = copy.copy(self._made[key])
                    twin.made_in, twin.freed_in, twin.followers = program, None, ()
                    recorder.events.append((action, twin))
                elif action == Action.EMPTY_CACHE:
                    recorder.empty_cache()
                elif (old := history[-1 - age].get(key)) and old.freed_in is None:
                    old.freed_in = program
                    recorder.events.append((action, old))
        for key in kept & self._lives.keys():
            for age in range(self._lives[key]):
                if held := self._iterations[-1 - age].made.get(key):
                    held.same_as = history[-1 - age].get(key)
        for key in self.piling:
            self._made[key].followers = [made[key] for made in history[-copies:]]
        return Repeats(self._made, history[-copies:], self.piling, count)


class Repeats:
    """The copies of an iteration. They get their sizes once the iteration after them has been traced."""

    def __init__(
        self,
        first: dict[Key, RecordedAllocation],
        copies: list[dict[Key, RecordedAllocation]],
        piling: set[Key],
        count: Size,
    ) -> None:
        self._first, self._copies, self._piling, self._count = first, copies, piling, count
        self._offsets = [count * number // len(copies) for number in range(len(copies) + 1)]
        self._lines: dict[tuple[Any, Any], list[Size]] = {}

    def reach(self, following: Iteration) -> None:
        """Gives the copies sizes that run in a straight line from the iteration before them to the one after them."""
        for key in self._copies[0]:
            start, end = self._first[key].request, following.made.get(key, self._first[key]).request
            for made, request in zip(self._copies, self._requests(start, end, key in self._piling), strict=True):
                made[key].request = request

    def _requests(self, start: Request, end: Request, piles_up: bool) -> list[Request]:
        sizes = self._line(start.size, end.size)
        if piles_up:  # a copy stands for all the iterations since the one before it
            spans = (after - before for before, after in zip(self._offsets, self._offsets[1:], strict=False))
            return [start._replace(size=round_up(size, 512) * span) for size, span in zip(sizes, spans, strict=True)]
        dims = [self._line(*pair) for pair in zip(start.shape, end.shape, strict=False)]
        return [start._replace(size=size, shape=tuple(shape)) for size, *shape in zip(sizes, *dims, strict=True)]

    def _line(self, start: Size, end: Size) -> list[Size]:
        """The size of each copy, on a straight line from `start` to `end`."""
        key = _identity(start), _identity(end)
        if key not in self._lines:
            rise = end - start
            self._lines[key] = [simplest(start + rise * offset // (self._count + 1)) for offset in self._offsets[1:]]
        return self._lines[key]


def _identity(size: Size) -> Any:
    return size.node if type(size) is SymInt else size


def _bytes(allocation: RecordedAllocation) -> int:
    return int(hint(allocation.request.size))


def _modules(iteration: Iteration) -> set[str]:
    """The modules that allocated in an iteration.

    A loop over a model's layers is no repetition, however alike they are.
    """
    return {allocation.site.module for allocation in iteration.made.values()}
