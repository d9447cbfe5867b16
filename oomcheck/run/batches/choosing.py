"""Chooses the batches of an epoch, and the samples of a batch, that are really loaded, from their estimated sizes."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oomcheck.run.batches.corpus import Estimates
from oomcheck.run.batches.reading import RepeatedIndices

_FIRST, _SPREAD, _MOST_RECORDS, _MOST_UNREADABLE = 3, 16, 32, 8
_LEAST_RISE = 0.01
_FEW_BATCHES = 64
"""An epoch with no more batches has every batch loaded."""
_FEW_SAMPLES, _SPREAD_IN_A_BATCH = 8, 3
"""A batch with no more samples is loaded whole. Of a larger batch, so many are loaded besides its largest."""


class Choice(NamedTuple):
    places: list[int]
    stands_for: np.ndarray
    """For every place in the epoch, the chosen one whose batch is most like its own."""
    unreadable: int
    """The batches with a sample that could not be measured, and that are not among the chosen."""


def choose_batches(order: Sequence[Sequence[int]], estimates: Estimates) -> Choice:
    """The batches to load: the largest in each respect, the records on the way there, and a spread of the rest."""
    counts = np.array(list(map(len, order)))
    starts = np.cumsum(counts) - counts
    rows = np.searchsorted(estimates.indices, np.fromiter(itertools.chain.from_iterable(order), np.int64))
    sizes, keys = (table[rows][:, np.ptp(table, 0) > 0] for table in (estimates.sizes, estimates.keys))
    longest, total = np.maximum.reduceat(sizes, starts), np.add.reduceat(sizes, starts).sum(1)
    # A picture is padded to the tallest and to the widest, and attention or a joiner multiplies two lengths.
    padded = counts * longest.prod(1, dtype=float)
    likeness = np.log1p(np.c_[counts, longest, total])
    measures = np.c_[counts, padded, total, longest, counts[:, None] * longest, np.maximum.reduceat(keys, starts)]
    unreadable = np.flatnonzero(np.add.reduceat(estimates.is_unreadable[rows], starts))
    spread = np.argsort(padded, kind="stable")[np.linspace(0, len(order) - 1, _SPREAD).astype(int)]
    first = len(order) if len(order) <= _FEW_BATCHES else _FIRST
    usual = np.setdiff1d(np.r_[:first, len(order) - 1, measures.argmax(0), _records(measures), spread], unreadable)
    stands_for, distance = np.zeros(len(order), int), np.full(len(order), np.inf)
    for place in usual:
        own = np.abs(likeness - likeness[place]).sum(1) + (counts != counts[place])
        stands_for[own < distance], distance = place, np.minimum(own, distance)
    stands_for[usual] = usual
    places = [*usual.tolist(), *unreadable[:_MOST_UNREADABLE].tolist()]
    return Choice(places, stands_for, len(unreadable[_MOST_UNREADABLE:]))


def in_brief(indices: list[int], estimates: Estimates) -> list[int]:
    """The batch with few distinct samples: the largest in each respect, and others that take the place of the rest.

    So it is padded to the same shape, and in all it holds at least as much, and less than one sample more.
    """
    rows = np.searchsorted(estimates.indices, indices)
    if len(indices) <= _FEW_SAMPLES or not estimates.is_whole or estimates.is_unreadable[rows].any():
        return indices
    respects, totals = np.c_[estimates.sizes[rows], estimates.keys[rows]], estimates.sizes[rows].sum(1, dtype=float)
    ranked = np.argsort(totals, kind="stable")
    spread = ranked[np.linspace(0, len(ranked) - 1, _SPREAD_IN_A_BATCH).astype(int)]
    loaded = {*respects.argmax(0)[np.ptp(respects, 0) > 0].tolist(), *spread.tolist()}
    rungs, brief, surplus = sorted(loaded, key=totals.__getitem__), RepeatedIndices(indices), 0.0
    for at in (at for at in ranked.tolist() if at not in loaded):
        above = int(np.searchsorted(totals[rungs], totals[at]))
        lower = rungs[max(above - 1, 0)]
        chosen = lower if totals[at] - totals[lower] <= surplus else rungs[above]
        brief[at], surplus = indices[chosen], surplus + totals[chosen] - totals[at]
    return brief


def _records(measures: np.ndarray) -> np.ndarray:
    """The batches that pass all before them in some respect, by the least share that leaves few enough."""
    highest = np.maximum.accumulate(measures)
    rising = np.flatnonzero((highest[1:] > highest[:-1]).any(1)) + 1
    rise = _LEAST_RISE
    while True:
        found = [0]
        for place in rising.tolist():
            if (highest[place] > (1 + rise) * highest[found[-1]]).any():
                found.append(place)
        if len(found) <= _MOST_RECORDS:
            return np.array(found)
        rise *= 1.5
