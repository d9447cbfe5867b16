"""Which steps of a long run go through the allocator."""

from collections.abc import Iterable, Sequence

import numpy as np


def choose_steps(peaks: np.ndarray, allowance: int, rooms: Sequence[int], required: Iterable[int] = ()) -> np.ndarray:
    """About `allowance` indices in order, given each step's estimated peak; all of them if there are no more than that.

    They are the first steps, those that set a new record (which makes the allocator ask for new segments), the heaviest
    with the step before each, those that lead up to the first step above each of `rooms`, and others evenly spaced.
    """
    count = len(peaks)
    if count <= allowance:
        return np.arange(count)
    share = max(allowance // 8, 2)
    records = np.flatnonzero(peaks[1:] > np.maximum.accumulate(peaks)[:-1]) + 1
    heaviest = np.argsort(-peaks, kind="stable")[:share]
    parts = [np.arange(share), spaced(records, 2 * share), heaviest, heaviest - 1, np.array([count - 1, *required])]
    for room in rooms:
        if peaks[first := int(np.argmax(peaks > room))] > room:
            parts.append(np.arange(first - share, first + 3))
    chosen = np.zeros(count, bool)
    chosen[np.clip(np.concatenate(parts), 0, count - 1)] = True
    chosen[spaced(np.flatnonzero(~chosen), allowance - int(chosen.sum()))] = True
    return np.flatnonzero(chosen)


def spaced(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the values, evenly spaced from the first to the last."""
    if len(values) <= count:
        return values
    return np.asarray(values[np.linspace(0, len(values) - 1, max(count, 0)).astype(int)])


def partly_replayed(replayed: int, steps: int) -> str:
    return (
        f"Every batch was checked against the capacity, but the allocator replayed {replayed:,} of the {steps:,} "
        "steps: the first ones, those that set a new record, the heaviest, those before the first that passes the "
        "card, and others evenly spaced. Fragmentation in between is not seen."
    )
