"""A dataset whose items are the shapes of batches. They are known beforehand, so it needs no survey."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from torch.utils.data import Dataset

from oomcheck.run.batches.contents import Description
from oomcheck.run.batches.findings import Findings
from oomcheck.run.batches.shapes import Dims
from oomcheck.run.batches.values import Measured
from oomcheck.trace.symbols import BATCH, Shape, Suffix


class Listed(Dataset[Shape]):
    """The shapes of one epoch's batches, for a loader with no `batch_size`."""

    def __init__(
        self,
        role: str,
        shapes: Mapping[str, Sequence[int]],
        varying: Sequence[str],
        rows: Sequence[int],
        worst: Sequence[int],
        length: int,
    ) -> None:
        """The epochs of one `role` count as one loader's. An epoch that is longer than its `rows` repeats them."""
        self.role, self.dims = role, Dims(tuple(varying))
        self._shapes, self._varying, self._rows, self._worst, self._length = shapes, varying, rows, worst, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, place: int) -> Shape:
        return self._shape(self._rows[place % len(self._rows)])

    @functools.cached_property
    def found(self) -> Findings:
        """What a survey would find. The first batch of each shape stands for the others."""
        _, firsts, which = np.unique(self._rows, return_index=True, return_inverse=True)
        found = Findings(self._length, list(self._rows), shuffled=bool(self._worst), complete=True)
        found.stands_for, found.kept = firsts[which], {place: self[place] for place in firsts.tolist()}
        found.descriptions = {place: self._described(shape) for place, shape in found.kept.items()}
        found.worst = [(self._described(shape), shape) for shape in map(self._shape, self._worst)]
        return found

    def _shape(self, row: int) -> Shape:
        return {name: column[row] for name, column in self._shapes.items()}

    def _described(self, shape: Shape) -> Description:
        lengths = tuple(shape[dim] for dim in self._varying)
        is_padded = any(shape[Suffix.PADDED.of(dim)] for dim in self._varying)
        totals = tuple(shape[Suffix.TOTAL.of(dim)] for dim in self._varying)
        elements = shape[BATCH] * math.prod(lengths)
        mask = "mask", frozenset({0, 1} if is_padded else {1})
        parts = Measured(totals, (), tuple(self._varying), (mask,))
        return Description(shape[BATCH], (), lengths, elements, elements, parts)
