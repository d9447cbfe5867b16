"""Moves a running loop on to its last iterations, once a few have shown how it changes."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from types import FrameType

from torch import Tensor

from oomcheck.meta.recorder import Events
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import storage_of
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.trace.labels import Category
from oomcheck.tracing.assemble import kind_of
from oomcheck.tracing.decoding.readings import VariableState, move_tensor, read, steady_change
from oomcheck.tracing.decoding.repeats import Iteration, Repeats, RoundPattern
from oomcheck.tracing.variables.measures import capacity
from oomcheck.tracing.variables.paths import Path, SearchLimits, Variable, Variables

LAST_TRACED = 2
"""How many iterations are traced at a loop's end.

Attention pads a mask unless its length is a multiple of 8, so the very last need not be the largest.
"""
_FEWEST_SKIPPED = 2
_MOST_TRIES, _MOST_JUMPS = 24, 16
_REACH = SearchLimits(depth=16, whole=512, all_globals=False)
"""A cache may lie deep inside the model, or be a list with a pair of tensors for each layer."""


class FastForward:
    def __init__(self, tracing: Tracing, *, locals_are_bounds: bool) -> None:
        """With `locals_are_bounds`, any number among the loop's own variables may be where some growth stops."""
        self._tracing, self._locals_are_bounds = tracing, locals_are_bounds
        self._first_program = max(len(tracing.recorder.programs) - 2, 0)  # a step may take events from the one before
        self._position: int | None = None
        self._iterations: list[Iteration] = []
        self._readings: list[dict[Path, VariableState]] = []
        self._repeats: Repeats | None = None
        self._tries = self._jumps = 0
        self._cache_kinds: set[str] = set()

    def turn(self, frame: FrameType) -> None:
        """Reads the variables of this frame, in which an iteration is about to begin."""
        self.finish()
        if self._tries < _MOST_TRIES:
            self._tries += 1
            found = Variables([frame], [], _REACH).walk()
            readings = {each.path: reading for each in found if (reading := read(each.value))}
            self._readings = [*self._readings[-2:], readings]
        else:
            self._readings = []

    def finish(self) -> None:
        """Takes down the iteration that has just ended, and sizes the skipped ones before it."""
        if self._tries >= _MOST_TRIES and not self._repeats:
            return
        programs = self._tracing.recorder.programs[self._first_program :]
        if self._position is not None:
            self._iterations = [*self._iterations[-3:], Iteration(_from(programs, self._position))]
            if self._repeats:
                self._repeats.reach(self._iterations[-1])
            self._label_cache()
        self._position, self._repeats = sum(map(len, programs)), None

    @property
    def carries_growth(self) -> bool:
        """Whether a tensor, or a list of tensors, was lengthened by the latest iteration."""
        before, latest = self._readings[-2:] if len(self._readings) > 1 else ({}, {})
        return any(
            reading.holds_tensors and path in before and _total(reading) > _total(before[path])
            for path, reading in latest.items()
        )

    def jump(self, frame: FrameType, room: Size) -> Size:
        """Skips up to `room` iterations, and gives how many."""
        if hint(room) < _FEWEST_SKIPPED or len(self._iterations) < 3 or len(self._readings) < 3:
            return 0
        changes, pattern = self._changes(), RoundPattern(self._iterations)
        if changes is None or not pattern.is_steady or self._jumps == _MOST_JUMPS:
            return 0
        count = min([room, *self._until_bounds(changes)])
        if count < _FEWEST_SKIPPED or not self._move(Variables([frame], [], _REACH), changes, count):
            return 0
        self._label_cache()
        self._repeats = pattern.repeat(self._tracing.recorder, count)
        self._iterations, self._readings, self._tries, self._jumps = [], [], 0, self._jumps + 1
        self._position = sum(map(len, self._tracing.recorder.programs[self._first_program :]))
        return count

    def _move(self, variables: Variables, changes: dict[Path, list[Size]], count: Size) -> bool:
        """Gives the variables what they would hold `count` iterations later. If one cannot be moved, none is."""
        found = [each for each in variables.walk() if all(each.path in readings for readings in self._readings)]
        if not all(_can_move(each, self._readings[-1][each.path]) for each in found if each.path in changes):
            return False
        for path, value, _ in reversed(found):  # a container comes after its items, since it may grow out of reach
            readings = [each[path] for each in self._readings]
            if isinstance(value, Tensor):
                if path in changes and (kind := _kind_of_cache(value)):
                    self._cache_kinds.add(kind)
                move_tensor(value, readings, changes.get(path, [0] * value.dim()), count)
            elif path in changes:
                (size,), (step,) = readings[-1].sizes, changes[path]
                variables.write(path, size + step * (count if readings[-1].is_number else int(count)), step)
        return True

    def _label_cache(self) -> None:
        for (kind, _), allocation in self._iterations[-1].made.items():
            if kind in self._cache_kinds:
                allocation.category = Category.KV_CACHE

    def _changes(self) -> dict[Path, list[Size]] | None:
        """Each moving variable's change per iteration. None if a tensor or a list shrinks, or grows unevenly."""
        changes = {}
        for path, latest in self._readings[-1].items():
            if all(path in readings for readings in self._readings):
                change = steady_change(*(readings[path].sizes for readings in self._readings))
                if not latest.is_number and (change is None or any(hint(step) < 0 for step in change)):
                    return None
                if change and any(map(hint, change)):
                    changes[path] = change
        return changes

    def _until_bounds(self, changes: dict[Path, list[Size]]) -> Iterator[Size]:
        """For each number that a growing size may stop at, how many iterations can be skipped before it.

        Growth may stop at a number that lies beside what grows, as a cache's does at its sliding window.
        """
        latest, bounds = self._readings[-1], dict[Hashable, set[int]]()
        for path, reading in latest.items():
            fixed = reading.is_number and path not in changes and type(reading.sizes[0]) is int
            if fixed and (self._locals_are_bounds or path.has_owner):
                bounds.setdefault(_owner(path), set()).add(reading.sizes[0])
        for path, change in changes.items():
            near = chain(bounds.get(_owner(path), ()), bounds.get((), ()))
            for bound in near:
                for size, step in zip(latest[path].sizes, change, strict=True):
                    if hint(step) > 0 and size <= bound:
                        yield (bound - size) // step - LAST_TRACED


def _owner(path: Path) -> Hashable:
    return path.keys[:-1] if path.has_owner else ()


def _can_move(variable: Variable, latest: VariableState) -> bool:
    if isinstance(variable.value, Tensor):
        return latest.layout is not None
    kind = type(variable.value)
    return (
        latest.is_number
        or (kind is list and not capacity(variable.value))
        or (kind is tuple and not variable.is_in_tuple)
    )


def _from(programs: Iterable[Events], position: int) -> Events:
    """The events of these programs from a position on, counted through all of them."""
    events: Events = []
    for program in programs:
        events += program[max(position, 0) :]
        position -= len(program)
    return events


def _total(reading: VariableState) -> int:
    return sum(map(hint, reading.sizes))


def _kind_of_cache(value: object) -> str | None:
    """The kind of a tensor's allocation if `cat` made it of floats, as for a hand-written cache. Otherwise None."""
    allocation = storage_of(value).allocation if isinstance(value, Tensor) and value.is_floating_point() else None
    return kind_of(allocation) if allocation and allocation.operator == "cat" else None
