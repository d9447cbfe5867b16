"""Puts the events of a hollow piece and of its template together.

The template says when each tensor is made and freed. The hollow run says which of its own are freed at all.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from oomcheck.meta.recorder import Events, RecordedAllocation, made_in
from oomcheck.run.hollow.templates import Template
from oomcheck.trace.format import Action

Place = tuple[Hashable, int]
"""What made an allocation, and how many like it come before it."""
Given = Sequence[RecordedAllocation | None]
"""The arguments of a piece's calls, in order."""


class SplicedEvent(NamedTuple):
    action: Action
    actual: RecordedAllocation | None
    """None for work inside a call, which only the template has."""
    traced: RecordedAllocation | None = None


def placed(allocations: Sequence[RecordedAllocation]) -> dict[Place, RecordedAllocation]:
    """The allocations that the script can see, by their places."""
    seen = Counter[Hashable]()
    found: dict[Place, RecordedAllocation] = {}
    for allocation in allocations:
        if not allocation.is_inner:
            origin = allocation.site.module, allocation.site.line, allocation.operator, allocation.request.dtype
            found[origin, seen[origin]] = allocation
            seen[origin] += 1
    return found


def _twins_of_older(
    template: Template, older: Sequence[RecordedAllocation], given: Given
) -> dict[RecordedAllocation, RecordedAllocation]:
    """For each tensor from before the template that it freed, one like it that the hollow piece freed.

    Arguments go by their places, since a hollow call lets go of them in another order.
    """
    twins = {
        traced: each for traced, each in zip(template.given, given, strict=False) if traced and each and each in older
    }
    alike: dict[Hashable, deque[RecordedAllocation]] = defaultdict(deque)
    for allocation in (each for each in older if each not in given):
        alike[allocation.site.module, allocation.operator].append(allocation)
    known = {*made_in(template.events), *template.given}
    freed = (
        each for action, each in template.events if action == Action.FREE and each not in known and not each.is_inner
    )
    return {each: queue.popleft() for each in freed if (queue := alike[each.site.module, each.operator])} | twins


def _frees_before(
    events: Events, frees: Collection[RecordedAllocation]
) -> dict[RecordedAllocation, list[RecordedAllocation]]:
    """For each allocation that the script can see, those of these frees that come just before it."""
    found, waiting = {}, list[RecordedAllocation]()
    for action, allocation in events:
        if action == Action.FREE and allocation in frees:
            waiting.append(allocation)
        elif action == Action.ALLOCATE and not allocation.is_inner:
            found[allocation], waiting = waiting, []
    return found


def spliced(template: Template, events: Events, given: Given) -> Iterator[SplicedEvent]:
    """The template's events, with the hollow piece's own allocations in their places.

    What the template did not free is freed as late as it may be.
    """
    made = made_in(events)
    unmatched = placed(made)
    twins = {
        each: unmatched.pop(place) for place, each in placed(made_in(template.events)).items() if place in unmatched
    }
    own = set(made)
    # The template has this piece's inner work, but not that of an earlier call whose graph the script drops now.
    freed = dict.fromkeys(
        each for action, each in events if action == Action.FREE and not (each.is_inner and each in own)
    )
    older = [each for each in freed if each not in own]
    twins = _twins_of_older(template, older, given) | twins
    early = _frees_before(events, set(older).difference(twins.values(), given))
    inner: dict[RecordedAllocation, None] = {}
    yield from (SplicedEvent(Action.ALLOCATE, each) for each in unmatched.values())
    for action, traced in template.events:
        twin = twins.get(traced)
        if action == Action.ALLOCATE:
            for before in early.get(twin, ()) if twin else ():
                del freed[before]
                yield SplicedEvent(Action.FREE, before)
            if not twin:
                inner[traced] = None
            yield SplicedEvent(action, twin, traced)
        elif action == Action.EMPTY_CACHE:
            yield SplicedEvent(action, None)
        elif twin in freed:
            del freed[twin]
            yield SplicedEvent(action, twin)
        elif (gone := template.replaced.get(traced, traced)) in inner:  # a kept tensor stays, and its successor goes
            del inner[gone]
            yield SplicedEvent(action, None, gone)
    yield from (SplicedEvent(Action.FREE, None, each) for each in inner)
    yield from (SplicedEvent(Action.FREE, each) for each in freed)
    if any(action == Action.EMPTY_CACHE for action, _ in events):
        yield SplicedEvent(Action.EMPTY_CACHE, None)
