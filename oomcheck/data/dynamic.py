"""Batches that are filled up to a budget of padded length."""

import numpy as np

from oomcheck.config.settings import DYNAMIC_SAMPLERS, DataSettings
from oomcheck.data.samples import Groups, Samples


def is_dynamic(data: DataSettings | None) -> bool:
    """Whether `data.budget` sets the size of the batches, and `batch_size` has no effect."""
    return data is not None and data.sampler in DYNAMIC_SAMPLERS


def bucket_edges(samples: Samples, data: DataSettings) -> np.ndarray:
    """The longest that each bucket but the last may hold, in the unit of `samples.values`.

    With `data.buckets` these are Lhotse's: each bucket holds about an equal share of the total length.
    """
    if data.bucket_edges is not None:
        return np.array(data.bucket_edges, float)
    key = ("edges", data.buckets)
    if key not in samples.memo:
        values = np.sort(samples.values)
        before = np.append(0, np.cumsum(values))
        share, starts = before[-1] / (data.buckets or 1), [0]
        while (start := int(np.searchsorted(before, before[starts[-1]] + share, "right"))) < len(values):
            starts.append(start)
        samples.memo[key] = np.unique(values[starts[1 : data.buckets or 1]])
    return np.asarray(samples.memo[key])


def bucket_of(samples: Samples, data: DataSettings) -> np.ndarray:
    """Each sample's bucket, from 0. A bucket may be empty."""
    return np.searchsorted(bucket_edges(samples, data), samples.values)


def room_for(values: np.ndarray, data: DataSettings) -> np.ndarray:
    """For each of `values`, the most samples that the budget allows in a batch with that longest. At least 1."""
    cost = values + values**2 / data.quadratic_length if data.quadratic_length else values
    budget = data.budget or 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        room = np.minimum(np.floor(budget / cost), data.max_batch_size or 2**40)
    # Samplers multiply, and the product can round the other way than the quotient does.
    room += (room + 1) * cost <= budget
    room -= room * cost > budget
    return np.asarray(np.clip(room, 1, data.max_batch_size or 2**40), np.int64)


def bucketed(samples: Samples, data: DataSettings, order: np.ndarray) -> Groups:
    """The batches of an epoch, in the order in which they close.

    Lhotse's rule. Samples come in `order` and join their bucket's batch, which is closed once one more of its
    longest would pass the budget. The sample that closes a batch stays in it, and may take it past the budget.
    """
    buckets, room = bucket_of(samples, data)[order], room_for(samples.values, data)
    arrivals = np.argsort(buckets, kind="stable")
    ends: list[int] = []
    done = 0
    for part in np.split(room[order[arrivals]], np.flatnonzero(np.diff(buckets[arrivals])) + 1):
        size = most = 0
        for allowed in part.tolist():
            done, size = done + 1, size + 1
            if size == 1 or allowed < most:
                most = allowed
            if size >= most:
                ends.append(done)
                size = 0
        if size and not data.drop_last:
            ends.append(done)
        elif size:
            ends.append(-done)
    signed = np.array(ends, np.int64)
    groups = Groups(order[arrivals], np.diff(np.abs(signed), prepend=0))
    kept = np.flatnonzero(signed > 0)
    return groups.pick(kept[np.argsort(arrivals[signed[kept] - 1])])


def packed_in_order(samples: Samples, data: DataSettings) -> Groups:
    """Batches by fairseq's rule: the samples are sorted, and a batch is closed before it would pass the budget."""
    order = np.argsort(samples.values, kind="stable")
    # The earliest start that a batch can have if it is to hold each place. It rises with the place.
    earliest = np.arange(len(order)) - room_for(samples.values[order], data) + 1
    end_from = np.searchsorted(earliest, np.arange(len(order)), "right")
    ends = [0]
    while ends[-1] < len(order):
        ends.append(int(end_from[ends[-1]]))
    return Groups(order, np.diff(ends))
