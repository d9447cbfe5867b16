"""Lines up two sequences of events, and finds the stretches in which they differ."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from tools.mockcuda.history import Event

ANCHOR = 4
"""After a difference, this many events in a row must agree."""
REACH = 400
"""The longest stretch that is searched for an anchor."""


class Difference(NamedTuple):
    expected: range
    got: range


def in_standard_order(events: list[Event], least: int = 0) -> list[Event]:
    """Without events under `least` bytes. Each run of frees is sorted: its order means nothing to the allocator."""
    runs = groupby((event for event in events if abs(event.size) >= least), lambda event: event.size < 0)
    return [event for frees, run in runs for event in (sorted(run, key=token) if frees else run)]


def token(event: Event) -> int:
    """Sizes that round to the same block are alike."""
    blocks = (abs(event.size) + 511) // 512
    return blocks if event.size > 0 else -blocks


def differences(expected: list[Event], got: list[Event]) -> Iterator[Difference]:
    left, right = [token(event) for event in expected], [token(event) for event in got]
    i = j = 0
    while i < len(left) or j < len(right):
        if left[i : i + 1] == right[j : j + 1]:
            i, j = i + 1, j + 1
            continue
        next_i, next_j = _next_anchor(left, right, i, j)
        yield Difference(range(i, next_i), range(j, next_j))
        i, j = next_i, next_j


def _next_anchor(left: list[int], right: list[int], i: int, j: int) -> tuple[int, int]:
    places: dict[tuple[int, ...], int] = {}
    for at in range(min(j + REACH, len(right)), j - 1, -1):
        places[tuple(right[at : at + ANCHOR])] = at
    anchors = ((at, tuple(left[at : at + ANCHOR])) for at in range(i, min(i + REACH, len(left)) + 1))
    found = [(at, places[anchor]) for at, anchor in anchors if anchor in places]
    return min(found, key=sum, default=(min(i + REACH, len(left)), min(j + REACH, len(right))))
