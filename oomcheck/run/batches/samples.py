"""What the report says of a loader's single samples: how long they are, and which are in a large batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from oomcheck.run.batches.feeds import Epoch
from oomcheck.run.batches.findings import hashable
from oomcheck.run.batches.keys import file_of
from oomcheck.trace.script import SampleFacts
from oomcheck.trace.symbols import dims_of, weight

_NAMED_SAMPLES, _NAMED_BATCHES = 3, 64
_MOST_PADDING = 0.1
"""A dim is a sample's length if, on average, it is within this share of the longest in the batch."""


def describe_samples(source: DataLoader[Any], epoch: Epoch) -> SampleFacts | None:
    """The samples' lengths, and the longest samples of the large batches. None unless the samples differ in size."""
    found = epoch.found
    if found.sizes is None or found.order is None or not np.ptp(found.sizes, 0).any():
        return None
    rows = {index: row for row, index in enumerate(found.indices)}
    members = {place: [rows.get(index, 0) for index in hashable(found.order[place])] for place in found.descriptions}
    dim, column = _length_column(epoch, np.array([found.sizes[each].max(0) for each in members.values()]))
    lengths = np.ceil(found.sizes[:, column] if dim else found.sizes.sum(1)).astype(int)
    weights = weight(epoch.shapes)
    heaviest = sorted(members, key=lambda place: -weights[place])[: _NAMED_BATCHES // 2]
    named = {place: members[place] for place in (*epoch.records[-_NAMED_BATCHES // 2 :].tolist(), *heaviest)}
    named[epoch.listed] = np.argsort(-lengths)[:_NAMED_SAMPLES].tolist()
    longest = {place: sorted(each, key=lambda row: -lengths[row])[:_NAMED_SAMPLES] for place, each in named.items()}
    names = _names(source, [found.indices[row] for row in {row for each in longest.values() for row in each}])
    values, counts = np.unique(lengths if dim else lengths[:0], return_counts=True)
    by_place = [(place, [names[found.indices[row]] for row in each]) for place, each in longest.items()]
    return SampleFacts(dim, values.tolist(), counts.tolist(), by_place)


def _length_column(epoch: Epoch, longest: np.ndarray) -> tuple[str, int]:
    """The longest dim that a column of the samples' sizes explains, with that column. `longest` has a row a batch."""
    places = list(epoch.found.descriptions)
    for dim in sorted(dims_of(epoch.shapes), key=lambda dim: -epoch.shapes[dim].max()):
        gaps = np.abs(1 - longest / np.maximum(epoch.shapes[dim][places, None], 1)).mean(0)
        gaps[np.ptp(longest, 0) == 0] = np.inf
        if gaps.min() < _MOST_PADDING:
            return dim, int(gaps.argmin())
    return "", 0


def _names(source: DataLoader[Any], indices: Sequence[Any]) -> dict[Any, str]:
    has_files = bool(file_of(source, indices[0]))
    return {index: (has_files and file_of(source, index)) or f"sample {index}" for index in indices}
