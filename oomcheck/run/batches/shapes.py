"""Turns the descriptions of an epoch's batches into a table of shapes, with a dim for each size that varies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oomcheck.run.batches.contents import Description
from oomcheck.trace.symbols import BATCH, dims_of

_MOST_DIMS = 4
_ELEMENTS, _LARGEST = "elements", "largest"


@dataclass(frozen=True)
class Dims:
    """How to read a batch's shape off its description."""

    of_sizes: tuple[str | None, ...] | None
    """For each of a description's sizes, its symbol if it has one. None if the batches differ in their structure, as
    lists of images do; those are only told apart by how many elements they hold."""
    totals: frozenset[str] = frozenset()
    """The dims that no tensor has beside the batch's own axis. They add up over the samples, as a graph's nodes do."""

    @classmethod
    def of(cls, descriptions: Sequence[Description]) -> "Dims":
        first = descriptions[0]
        if not first.sizes or any(each.structure != first.structure for each in descriptions):
            return cls(None)
        table, samples = (
            np.array([each.sizes for each in descriptions]),
            np.array([each.samples for each in descriptions]),
        )
        names: list[str | None] = []
        lengths: dict[bytes, str] = {}
        padded: set[str | None] = set()
        for _, rank in first.structure:
            own: list[str | None] = []
            for column in table.T[len(names) : len(names) + rank]:
                # Another size may equal the batch's by chance, so only the first such axis is taken for it.
                if BATCH not in own and len(own) < 2 and (column == samples).all():
                    own.append(BATCH)
                elif np.ptp(column):
                    own.append(lengths.setdefault(column.tobytes(), f"length{len(lengths) + 1 if lengths else ''}"))
                else:
                    own.append(None)
            names += own
            if BATCH in own:
                padded.update(own)
        return cls(tuple(names), frozenset(lengths.values()) - padded) if len(lengths) <= _MOST_DIMS else cls(None)

    def shape(self, described: Description) -> dict[str, int]:
        if self.of_sizes is None:
            sizes = {_ELEMENTS: -(-described.elements // described.samples), _LARGEST: described.largest}
        else:
            sizes = {name: size for name, size in zip(self.of_sizes, described.sizes, strict=False) if name}
        return {BATCH: described.samples, **sizes}

    def table(self, descriptions: Sequence[Description]) -> dict[str, np.ndarray]:
        shapes = [self.shape(each) for each in descriptions]
        return {name: np.array([shape[name] for shape in shapes], np.int64) for name in shapes[0]}


def lengths_vary(table: dict[str, np.ndarray]) -> bool:
    """Whether the batches differ in shape. A last batch with fewer samples does not count."""
    full = table[BATCH] == table[BATCH].max()
    return bool((~full).sum() > 1) or any(np.ptp(table[name][full]) for name in dims_of(table))
