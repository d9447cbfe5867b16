"""The script's `for` and `while` loops as they run, and how to move the iterator of a `for` loop on."""

import functools
import inspect
import itertools
import math
import numbers
import operator
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oomcheck.meta.call_sites import caller
from oomcheck.meta.state import Tracing, current, untraced
from oomcheck.run.batches import contents
from oomcheck.run.batches.drawing import Drawn
from oomcheck.run.batches.reading import length_of
from oomcheck.run.batches.records import Measures
from oomcheck.tracing.sample_tables import SampleTables
from oomcheck.tracing.variables import iterators

COUNTS_STEP = 1.06
"""A number that an iterator gives may be a length, or only a count. It is a record if it is so much larger."""
_MOST_FIELDS = 8
"""A record with no more fields describes a sample, as by its file and length. A longer one is data."""


def measure(item: Any) -> Measures:
    """Every respect in which an item of the script's own may be larger than another."""
    named = {f"table {at}": _magnitude(size) for at, size in enumerate(current().part(SampleTables).named_by(item))}
    if isinstance(item, numbers.Real | np.bool_):
        return Measures(dict([*named.items(), ("number", _magnitude(item))]), [("number", frozenset({float(item)}))])
    with untraced():
        described = contents.describe(item, None)
    parts = described.parts._replace(numbers=tuple(map(_magnitude, described.parts.numbers)))
    return described._replace(parts=parts).measures_with(**named)


def _magnitude(number: Any) -> int:
    return math.floor(math.log(float(number), COUNTS_STEP)) if 1 < float(number) < math.inf else 0


def _is_a_name(item: Any) -> bool:
    """Whether it is a path or an id, perhaps with a label. A text with spaces is a sample itself."""
    fields = [*item.values()] if type(item) is dict else item if type(item) in (list, tuple) else [item]
    others = [each for each in fields if not isinstance(each, numbers.Number)] if len(fields) <= _MOST_FIELDS else []
    return bool(others) and all(isinstance(each, os.PathLike | str) and " " not in str(each) for each in others)


class _Numbers:
    """Measures the items of an iterator. It is apart from `Items`, since a cycle would keep a list of tensors alive."""

    def __init__(self) -> None:
        self._latest = deque[float](maxlen=3)
        self.are_names = False
        """Whether the items only name their samples, as paths do, and say nothing of their sizes."""

    @property
    def are_a_count(self) -> bool:
        """Whether the latest items rose by one each, as epochs do. Then none but the last needs a landing."""
        return len(self._latest) == 3 and all(b - a == 1 for a, b in itertools.pairwise(self._latest))

    def measure(self, item: Any) -> Measures:
        if isinstance(item, numbers.Real):
            self._latest.append(float(item))
        is_an_index = any(current().part(SampleTables).named_by(item))
        self.are_names = _is_a_name(item) and not is_an_index
        return Measures({}) if self.are_a_count and not is_an_index else measure(item)


class Items:
    """One iterator that a `for` loop draws on, directly or through `enumerate` and `zip`."""

    def __init__(self, iterable: Any, tracing: Tracing, seconds: float) -> None:
        self._iterator, self._tracing = iter(iterable), tracing
        self._length = length_of(iterable)
        self._is_range = isinstance(self._iterator, iterators.OF_RANGES)
        self.numbers = _Numbers()
        self.drawn = None if self._is_range else Drawn(self._iterator, self.numbers.measure, seconds)
        """None if there is no need to look at the items: for a range, and for what passes on a loader's batches."""
        if self.drawn:
            self.drawn.is_measured = False
        self._source: Iterator[Any] = self.drawn or self._iterator
        self._index = 0

    def __iter__(self) -> "Items":
        return self

    def __next__(self) -> Any:
        if self.drawn and self.drawn.is_too_slow and self._index >= self._length:
            raise StopIteration
        fetches = self._tracing.fetches
        item = next(self._source)
        self._index += 1
        if self._tracing.fetches != fetches:
            self.drawn, self._source = None, self._iterator
        return item

    @property
    def remaining(self) -> float:
        left = operator.length_hint(self._iterator, -1) if self.drawn or self._is_range else -1
        return left if left >= 0 and not (self.drawn and self.drawn.is_too_slow) else self._length - self._index

    @property
    def passing_on(self) -> Iterator[Any] | None:
        """The iterator, if it passes on a loader's batches. What it counts on the way is moved as variables are."""
        return None if self.drawn or self._is_range else self._iterator

    def move(self, count: int) -> None:
        """Moves past so many items.

        Whatever is drawn has been drawn already, and a loader's feed is moved by itself.
        """
        if self._is_range:
            iterators.move_on(self._iterator, count)
        self._index += count


def _through(wrapper: Any, item: Any) -> Any:
    """What an `enumerate` or an `islice` makes of an item. It counts on, since the script may draw on it again."""
    at = iterators.position(wrapper)
    iterators.move_on(wrapper, 1)
    return (at, item) if type(wrapper) is enumerate else item[1]


class RunningLoop:
    """One run of a `while` loop, and what a `for` loop has in common with that."""

    def __init__(self, line: str, has_exit: bool = False) -> None:
        self.line, self.index = line, 0
        self.has_exit, self.is_cut_off = has_exit, False
        """Whether it is a `while` loop with a test or a `break`, and whether it is to end though neither ends it."""
        self.steps_at_turn: int | None = None
        """How many steps had begun when its present iteration did."""
        self.updates_at_start = 0
        self.progress: Any = None
        """The jump's notes on it."""
        self.parts: list[Items] = []
        self.runs_again = False
        """Whether a `for` loop around it has further iterations."""
        self.is_in_while = False

    @property
    def remaining(self) -> float:
        return min((part.remaining for part in self.parts), default=math.inf)

    def move(self, count: int) -> None:
        self.index += count


class ForLoop(RunningLoop):
    def __init__(self, iterable: Any, line: str, loops: "Loops") -> None:
        super().__init__(line)
        self._iterable, self._loops = iterable, loops
        self._wrappers: list[Any] = []

    def __len__(self) -> int:
        return len(self._iterable)

    def __iter__(self) -> Iterator[Any]:
        items, self._iterable = self._unwrapped(self._iterable), None
        self.runs_again = any(0 < outer.remaining < math.inf for outer in self._loops.running)
        self.is_in_while = bool(self._loops.whiles)
        self._loops.running.append(self)
        try:
            while True:
                self._loops.turn_of(self)
                self.index += 1
                yield next(items)  # the item is not held here, since it may be the last reference to a batch
        except StopIteration:
            self._loops.on_end(self, True)
        except GeneratorExit:
            self._loops.on_end(self, False)
        finally:
            self._loops.running.remove(self)

    def _unwrapped(self, iterable: Any) -> Iterator[Any]:
        """An iterator that gives the same items, with parts that can be moved."""
        if type(iterable) is zip and len(parts := iterable.__reduce__()) == 2:
            return zip(*map(self._unwrapped, parts[1]), strict=False)
        if type(iterable) is enumerate or iterators.only_ends(iterable):
            self._wrappers.append(iterable)
            items = self._unwrapped(iterators.sources(iterable)[0])
            if type(iterable) is not enumerate:  # the range says how long the loop is
                items = zip(self._unwrapped(range(iterators.position(iterable) or 0)), items, strict=False)
            return map(functools.partial(_through, iterable), items)
        self.parts.append(Items(iterable, self._loops.tracing, self._loops.seconds))
        return self.parts[-1]

    def move(self, count: int) -> None:
        super().move(count)
        for part in self.parts:
            part.move(count)
        for wrapper in self._wrappers:
            iterators.move_on(wrapper, count)


class Loops:
    def __init__(self, tracing: Tracing, seconds: float, steps: Callable[[], int], updates: Callable[[], int]) -> None:
        """`seconds` limits the drawing of each iterator. `steps` and `updates` say how many there have been."""
        self.tracing, self.seconds, self._steps, self._updates = tracing, seconds, steps, updates
        self.on_turn: Callable[[RunningLoop], None] = lambda loop: None
        """Is called when an iteration that held a step is over."""
        self.on_end: Callable[[RunningLoop, bool], None] = lambda loop, is_exhausted: None
        self.running: list[ForLoop] = []
        self.whiles: dict[tuple[int, str], RunningLoop] = {}

    def iterations(self) -> float:
        """The iterations of the innermost `for` loop over the whole run, as far as the loops around it tell.

        A `while` loop that holds steps says nothing, and is taken to be long.
        """
        if any(loop.index > 1 and loop.steps_at_turn for loop in self.whiles.values()):
            return math.inf
        return math.prod(loop.index + loop.remaining for loop in self.running if math.isfinite(loop.remaining))

    def is_one_iteration_left(self) -> bool:
        """Whether the running loops have just one iteration after this. That last one may have a short batch."""
        left = [loop.remaining for loop in self.running if loop.index + loop.remaining > 1]
        return not self.whiles and left[-1:] == [1] and not any(left[:-1])

    def turn_of(self, loop: RunningLoop) -> None:
        """Begins an iteration of a loop, and calls `on_turn` if the last one held a step."""
        before, loop.steps_at_turn = loop.steps_at_turn, self._steps()
        if before is None:
            loop.updates_at_start = self._updates()
        elif before != loop.steps_at_turn:
            for part in loop.parts:
                if part.drawn:
                    part.drawn.is_measured = True
            self.on_turn(loop)

    def follow(self, iterable: Any, line: str) -> Any:
        """Wraps a `for` loop's iterable, unless the loop is in a generator.

        Such a loop makes batches, and is moved with the loop that draws on that generator.
        """
        return iterable if caller().f_code.co_flags & inspect.CO_GENERATOR else ForLoop(iterable, line, self)

    def turn(self, line: str, has_exit: bool) -> bool:
        """Says whether the `while` loop goes on."""
        frame = caller()
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return True
        loop = self.whiles.get((id(frame), line)) or self.whiles.setdefault(
            (id(frame), line), RunningLoop(line, has_exit)
        )
        self.turn_of(loop)
        loop.index += 1
        return not loop.is_cut_off

    def leave(self, line: str) -> None:
        if self.whiles and (loop := self.whiles.pop((id(caller()), line), None)):
            self.on_end(loop, False)
