"""The script's own `for` loops, which can really be moved on: a range by its index, and any other by drawing on it."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import GeneratorType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from oomcheck.meta.symbolic.sizes import hint
from oomcheck.script import batches

_MUCH_LARGER = 1.1
"""An item that is so much larger than all before it is traced in its own place. Of lesser ones, only the largest is."""


class Loop:
    """Iterates a range."""

    def __init__(self, items: Any, loops: "Loops") -> None:
        self.items, self._loops, self.index = items, loops, 0
        self.within = loops.drawing[-1] if loops.drawing else None
        """The stream whose generator this loop is part of."""
        self.updates_at_start = 0
        """How many updates had been traced when the present iteration began."""
        self.feed_at_start: object = None

    @property
    def remaining(self) -> float:
        return len(self.items) - self.index

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        self._loops.active.append(self)
        try:
            while True:
                if not self._loops.passing_over:
                    self._loops.iteration_starts(self)
                    self._loops.on_iteration(self)
                if self.remaining <= 0:
                    return
                self.index += 1
                yield self.items[self.index - 1]
        finally:
            self._loops.active.remove(self)


class Stream(Loop):
    """Iterates a list, a generator or a loader of the script's own making. Its items may be the batches."""

    remaining = math.inf

    def __init__(self, items: Iterable[Any], loops: "Loops") -> None:
        super().__init__(items, loops)
        self.sizes: set[int] = set()
        """The numbers of elements that its items have had, since a step was first seen to take one."""
        self.ahead: deque[Any] = deque()
        self.ended = self.too_slow = self.feeds_steps = False
        self.step_at_start: object = None
        self._iterator: Iterator[Any] = iter(())
        self._seconds = 0.0

    @property
    def can_pass_over(self) -> bool:
        return self.feeds_steps and not (self.too_slow or self in self._loops.drawing)

    def __iter__(self) -> Iterator[Any]:
        self._iterator = iter(self.items)
        self._loops.active.append(self)
        try:
            while True:
                self._loops.on_iteration(self)
                if not self.ahead and not self._draw(self.ahead.append):
                    return
                self.index += 1
                if self.feeds_steps:
                    self.sizes.add(_elements(self.ahead[0]))
                yield self.ahead.popleft()
        finally:
            self._loops.active.remove(self)

    def _draw(self, keep: Callable[[Any], None]) -> bool:
        self._loops.drawing.append(self)
        try:
            if not self.ended:
                keep(next(self._iterator))
        except StopIteration:
            self.ended = True
        finally:
            self._loops.drawing.remove(self)
        return not self.ended

    def pass_over(self, most: float, rate: int, seconds: float) -> int:
        """Draws and drops up to `most` cycles of `rate` items, and says how many.

        The largest and the latest are kept.
        """
        held: list[tuple[int, Any]] = []
        cycles, started, largest = 0, time.monotonic() - self._seconds, max(self.sizes, default=0)
        self._loops.passing_over = True
        try:
            while cycles < most and self._draw(self.ahead.append):
                held.append((_elements(self.ahead[0]), self.ahead.popleft()))
                self.sizes.add(held[-1][0])
                if held[-1][0] > _MUCH_LARGER * largest:
                    break
                if len(held) == 3 * rate:
                    smallest = sorted(range(2 * rate), key=lambda at: held[at][0])[:rate]
                    held, cycles = [pair for at, pair in enumerate(held) if at not in smallest], cycles + 1
                self._seconds = time.monotonic() - started
                if self._seconds > seconds:
                    self.too_slow = True
                    break
        finally:
            self._loops.passing_over = False
        self.ahead.extend(item for _, item in held)
        return cycles


def _elements(item: Any) -> int:
    """Of all its tensors, arrays and texts, or else of its lists of numbers."""
    arrays = [value for _, value in batches.arrays_in(item)]
    sizes = [len(each) if isinstance(each, str) else math.prod(map(hint, each.shape)) for each in arrays]
    return sum(sizes) if arrays else sum(batches.sample_sizes(item))


def _is_stream(iterable: Any) -> bool:
    if type(iterable).__module__ == "builtins":
        return type(iterable) in (list, tuple, GeneratorType, map, filter, zip, enumerate)
    is_array = hasattr(type(iterable), "__array__")
    return isinstance(iterable, Iterable) and not is_array and not isinstance(iterable, DataLoader | nn.Module | Loop)


class Loops:
    def __init__(self, iteration_starts: Callable[[Loop], None]) -> None:
        self.iteration_starts = iteration_starts
        self.on_iteration: Callable[[Loop], None] = lambda loop: None
        self.active: list[Loop] = []
        self.drawing: list[Stream] = []
        self.passing_over = False

    def follow(self, iterable: Any) -> Any:
        """The iterable itself, or one that gives the same items and that the pacer can move on."""
        if type(iterable).__module__.startswith("tqdm"):
            iterable.iterable = self.follow(iterable.iterable)
        elif type(iterable) is range:
            return Loop(iterable, self) if iterable[1:] else iterable
        elif _is_stream(iterable) and not self.passing_over:
            return Stream(iterable, self)
        return iterable

    def snapshot(self) -> dict[Loop, int]:
        return {loop: loop.index for loop in self.active}


def stream_among(rates: dict[Loop, int]) -> Stream | None:
    """Of the loops that move with the steps, the stream that the batches come from."""
    streams = [loop for loop in rates if isinstance(loop, Stream) and loop.within is None and loop.can_pass_over]
    return max(streams, key=lambda stream: (len(stream.sizes), max(stream.sizes, default=0)), default=None)


def loop_rates(snapshots: list[dict[Loop, int]]) -> dict[Loop, int]:
    """The loops that moved on alike between each of these snapshots and the next."""
    rates = {}
    for loop in snapshots[-1]:
        if all(loop in snapshot for snapshot in snapshots):
            changes = {later[loop] - earlier[loop] for earlier, later in itertools.pairwise(snapshots)}
            if len(changes) == 1 and min(changes) > 0:
                rates[loop] = min(changes)
    return rates
