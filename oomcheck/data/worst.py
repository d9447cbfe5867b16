"""The heaviest batches that a random order could make."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oomcheck.config.settings import DataSettings
from oomcheck.data import dynamic
from oomcheck.data.samples import Columns, Samples

NEGLIGIBLE = 1e-6
"""Batches that pass a dynamic budget so far that a whole run is less likely than this to hold one are left out."""
_MOST_SINGLES = 256


@dataclass(frozen=True, eq=False)
class Candidates:
    """Shapes of which one is the worst. Which one depends on the model, so each needs a look. `len()` counts them."""

    shapes: Columns
    assumptions: tuple[str, ...]
    samples: Samples = field(repr=False)
    leaders: list[np.ndarray] = field(repr=False)

    def __len__(self) -> int:
        return len(self.leaders)

    def sample_ids(self, row: int, most: int = 5) -> list[str]:
        """The ids of the samples that make the batch at `row` heavy, longest first."""
        return self.samples.longest_ids(self.leaders[row], most)


class _Batch(NamedTuple):
    size: int
    longest: dict[str, int]
    totals: dict[str, int]
    leaders: np.ndarray


def is_random(data: DataSettings | None) -> bool:
    """Whether a real run may put other samples together than `make_batches` does."""
    return data is not None and not data.exact_order and data.sampler in ("shuffled", "group_by_length", "dynamic")


def worst_possible(samples: Samples, data: DataSettings, batch_size: int, world_size: int = 1) -> Candidates | None:
    """The worst batches that any order could make, with every dim at its longest at once, and with padding if there
    can be any. None when the batches do not depend on the order (see `is_random`), or when no dim varies."""
    if not is_random(data) or not samples.lengths:
        return None
    notes: tuple[str, ...] = ()
    if dynamic.is_dynamic(data):
        batches = _under_budget(samples, data)
        notes = (
            "As in Lhotse, the sample that closes a batch can take it past the budget. Such batches were checked, "
            "but for those with less than one chance in a million of coming up in the run.",
        )
    else:
        filled = data.sampler == "group_by_length" and world_size > 1
        size = batch_size if filled else min(batch_size, -(-len(samples) // world_size))
        batches = _heaviest(samples, np.arange(len(samples)), size)
    longest = {name: np.array([batch.longest[name] for batch in batches], np.int64) for name in samples.lengths}
    totals = {name: np.array([batch.totals[name] for batch in batches], np.int64) for name in samples.lengths}
    shapes = samples.shapes_from(np.array([batch.size for batch in batches], np.int64), longest, totals)
    return Candidates(shapes, notes, samples, [batch.leaders for batch in batches])


def _heaviest(samples: Samples, pool: np.ndarray, size: int, closer: np.ndarray | None = None) -> list[_Batch]:
    """The heaviest batches of `size` from `pool`. With `closer`, the last sample is the longest in `closer` instead."""
    if size == 1:
        return _singles(samples, pool if closer is None else closer)
    longest, fullest, padded, leaders = {}, {}, {}, []
    for name, column in samples.lengths.items():
        count = min(size if closer is None else size - 1, len(pool))
        top = np.resize(pool[np.argpartition(column[pool], -count)[-count:]], size)
        if closer is not None:
            top[-1] = closer[column[closer].argmax()]
        longest[name], fullest[name] = int(column[top].max()), int(column[top].sum())
        # Padding can change the kernel, so if the longest samples are all alike, a shorter one takes a place.
        shorter = column[pool][column[pool] < longest[name]]
        alike = fullest[name] == size * samples.padded(name, longest[name]) and len(shorter)
        padded[name] = fullest[name] - longest[name] + int(shorter.max()) if alike else fullest[name]
        leaders.append(top)
    totals = [padded] if padded == fullest else [padded, fullest]
    return [_Batch(size, longest, total, np.concatenate(leaders)) for total in totals]


def _singles(samples: Samples, pool: np.ndarray) -> list[_Batch]:
    """The heaviest batches of one: each sample that no other matches in every dim, and each dim's longest padded."""
    table = np.stack([column[pool] for column in samples.lengths.values()], 1)
    left = np.lexsort(table.T[::-1])[::-1]
    front: list[np.intp] = []
    while len(left) and len(front) < _MOST_SINGLES:
        front.append(left[0])
        left = left[(table[left] > table[left[0]]).any(1)]
    for lengths, multiple in zip(table.T, samples.multiples.values(), strict=True):
        if (uneven := lengths * (lengths % multiple > 0)).any():
            front.append(uneven.argmax())
    rows = [(table[at], pool[[at]]) for at in dict.fromkeys(front)]
    if len(left):
        rows.append((table[left].max(0), pool[left]))
    named = [(dict(zip(samples.lengths, row.tolist(), strict=True)), leaders) for row, leaders in rows]
    return [_Batch(1, lengths, lengths, leaders) for lengths, leaders in named]


def _under_budget(samples: Samples, data: DataSettings) -> list[_Batch]:
    """Each bucket's heaviest batches: as many short samples as keep a batch open, and then the bucket's longest."""
    order = np.argsort(samples.values, kind="stable")
    batches = []
    for bucket in np.split(order, np.flatnonzero(np.diff(dynamic.bucket_of(samples, data)[order])) + 1):
        room = dynamic.room_for(samples.values[bucket], data)
        # A batch reaches the size n if each of the n - 1 samples before the last leaves room for n.
        sizes = np.arange(1, min(int(room[0]), len(bucket)) + 1)
        allowing = np.searchsorted(-room, -sizes, "right")
        expected = (sizes - 1) * np.log(allowing / len(bucket)) + np.log(len(bucket) * data.epochs)
        largest = int(sizes[(allowing >= sizes - 1) & (expected >= np.log(NEGLIGIBLE))].max())
        # Smaller batches draw on more samples, which matters only for another dim or for the total length.
        smallest = min(int(room[-1]), largest)
        for size in np.unique(np.geomspace(smallest, largest, 4).round().astype(int)).tolist()[::-1]:
            batches += _heaviest(samples, bucket[: allowing[size - 1]], size, bucket)
    return batches
