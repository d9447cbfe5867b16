"""Finds out what a model does at a new length with tensors that it built once and kept, such as masks."""

import copy
import functools
import gc
from collections.abc import Callable
from typing import Any

from torch import SymInt

from oomcheck.guesses import doubt
from oomcheck.locations import is_users
from oomcheck.meta.recorder import RecordedAllocation, made_in
from oomcheck.meta.symbolic.sizes import Size, hint, node_of
from oomcheck.model_script.updates import MODEL_PHASES, Updates
from oomcheck.run.steps import SMALL
from oomcheck.trace.format import Action
from oomcheck.trace.labels import Category
from oomcheck.trace.schedule import NewLength, Renewal, ScheduledStep
from oomcheck.tracing.annotator import SymbolValues
from oomcheck.tracing.assemble import kind_of

Batches = Callable[[Callable[[], SymbolValues]], list[ScheduledStep]]
"""Runs some batches, and asks for the sizes of each."""

_MOST_LENGTHS, _MOST_EVENTS = 300, 30_000
"""How far a cache is followed. The events bound the time that it takes for a large model."""
_FEW_LENGTHS = 8
"""A cache that keeps more is taken to keep all, unless it is an `lru_cache` with a limit."""
_STRIDES = (1, 64, -1, -64)
"""The steps to try between lengths. A model may refuse lengths that are longer, or no multiple of something."""


def renewal(updates: Updates, dims: list[str], evaluate: Batches | None) -> Renewal | None:
    """When and how the model remakes its kept tensors at a new length, or None.

    `dims` are the dims that vary. Nothing may be traced after this, since the model is left at other lengths.
    """
    kept = [each for each in _built_once(updates) if _may_follow(each.request.size, dims, updates)] if dims else []
    if not kept:
        return None
    algebra = updates.tracing.algebra
    guards = dict(algebra.guards)  # the other lengths only stand for the traced one, so their guards do not count
    try:
        for stride in _STRIDES:
            try:
                return _Probe(updates, dims, kept, stride).renewal(evaluate)
            except Exception:
                continue
    finally:
        algebra.guards = guards
    line = kept[0].site.line
    updates.tracing.guess(
        doubt(
            f"The tensor made at {line} is kept, and no other length could be traced after it.",
            "Make it once, for the longest length.",
            line=line,
        )
    )
    return None


def _may_follow(size: Size, dims: list[str], updates: Updates) -> bool:
    """Whether a size may depend on the dims.

    One that is no expression in them can still come from a dim that the job took as a plain int.
    """
    if type(size) is SymInt and node_of(size).symbols & set(dims):
        return True
    algebra, shape = updates.tracing.algebra, updates.tracing.shape
    return hint(size) > SMALL and any(algebra.is_pinned(algebra.symbol(dim, shape[dim])) for dim in dims)


def _built_once(updates: Updates) -> list[RecordedAllocation]:
    """The tensors that the model made in some step and still keeps, but not those that each update makes anew."""
    programs, last = updates.tracing.recorder.programs, updates.done[-1].programs
    alive = [
        allocation
        for events in programs[1 : last.stop]
        for allocation in made_in(events)
        if allocation.freed_in is None and allocation.phase in MODEL_PHASES
        if not allocation.label and allocation.category is not Category.WORKSPACE
    ]
    each_time = {kind_of(allocation) for allocation in alive if allocation.made_in in last}
    return [allocation for allocation in alive if kind_of(allocation) not in each_time]


def _bounded_caches() -> list[Any]:
    """The user's `lru_cache` functions that have a limit."""
    kind = type(functools.lru_cache(len))
    caches: list[Any] = [each for each in gc.get_objects() if type(each) is kind]
    return [each for each in caches if each.cache_info().maxsize and is_users(_file_of(each.__wrapped__))]


def _file_of(function: Any) -> str:
    return function.__code__.co_filename if hasattr(function, "__code__") else "<"


class _Probe:
    def __init__(self, updates: Updates, dims: list[str], kept: list[RecordedAllocation], stride: int) -> None:
        self._updates, self._dims, self._kept, self._stride = updates, dims, kept, stride
        self._programs, self._algebra = updates.tracing.recorder.programs, updates.tracing.algebra
        self._kinds = set(map(kind_of, kept))
        self._lengths = 0

    def renewal(self, evaluate: Batches | None) -> Renewal:
        schedule = self._at_new_lengths(self._updates.batches)
        made, freed = self._count(schedule)
        if made > freed:
            at, schedule = NewLength.UNSEEN, schedule + self._until_full()
        elif made and self._count(self._updates.batches(lambda: self._updates.sizes))[0]:
            at = NewLength.CHANGED
        else:
            at = NewLength.LONGER
        if evaluate:
            schedule += self._at_new_lengths(evaluate)[:-1]
        if not made:
            for step in schedule:
                self._rebuild_in(step.program)
        return Renewal(at, schedule)

    def _until_full(self) -> list[ScheduledStep]:
        """The first update at which a cache drops as much as it gains, if that comes soon enough."""
        events, caches = 0, {cache: cache.cache_info().currsize for cache in _bounded_caches()}
        while events < _MOST_EVENTS and self._lengths < _MOST_LENGTHS:
            if self._lengths > _FEW_LENGTHS and all(each.cache_info().currsize == had for each, had in caches.items()):
                break
            start, steps = self._lengths, self._at_new_lengths(self._updates.batches)
            events += sum(len(self._programs[step.program]) for step in steps)
            made, freed = self._count(steps)
            if made <= freed:
                return [step._replace(start=start) for step in steps] if made else []
        return []

    def _at_new_lengths(self, batches: Batches) -> list[ScheduledStep]:
        """Runs each batch at a length of its own, and writes its sizes as if that were the traced one."""
        shifts = {}

        def next_sizes() -> SymbolValues:
            self._lengths += 1
            shifts[len(self._programs)] = shift = self._lengths * self._stride
            return {**self._updates.sizes, **{dim: self._updates.sizes[dim] + shift for dim in self._dims}}

        steps = batches(next_sizes)
        for program, shift in shifts.items():
            for allocation in made_in(self._programs[program]):
                size, *shape = (
                    self._back(each, shift) for each in (allocation.request.size, *allocation.request.shape)
                )
                allocation.request = allocation.request._replace(size=size, shape=tuple(shape))
        return steps

    def _back(self, size: Size, shift: int) -> Size:
        """A size that was traced `shift` past the traced length, rewritten to have that value at the traced length."""
        if type(size) is not SymInt:
            return size
        sizes: Any = self._updates.sizes
        shifted = {dim: node_of(sizes[dim] - shift) for dim in self._dims if type(sizes[dim]) is SymInt}
        return self._algebra.substitute(node_of(size), shifted).value

    def _count(self, steps: list[ScheduledStep]) -> tuple[int, int]:
        """How many kept tensors these steps make, and how many they free."""
        made = freed = 0
        for step in steps:
            for action, allocation in self._programs[step.program]:
                if action in (Action.ALLOCATE, Action.FREE) and kind_of(allocation) in self._kinds:
                    made += action == Action.ALLOCATE and allocation.freed_in != step.program
                    freed += action == Action.FREE and allocation.made_in != step.program
        return made, freed

    def _rebuild_in(self, program: int) -> None:
        """Has a program free and remake the kept tensors.

        A table with room to spare is not remade at the next length, but it is at some longer one.
        """
        for old in reversed(self._kept):
            new = copy.copy(old)
            new.made_in, new.freed_in = program, None
            self._programs[program][:0] = [(Action.FREE_EARLIER, old), (Action.ALLOCATE, new)]
