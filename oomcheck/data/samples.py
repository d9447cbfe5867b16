"""The lengths of a data set's samples, and the shapes of batches made of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from oomcheck.guesses import Guess
from oomcheck.trace.symbols import Suffix

Columns = dict[str, np.ndarray]
"""Many shapes: an int64 array for each symbol of a trace."""


class Groups(NamedTuple):
    """Batches as runs of one array of sample indices."""

    order: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of_size(cls, order: np.ndarray, size: int) -> "Groups":
        """Full batches, and a smaller last one of what is left."""
        full, rest = divmod(len(order), size)
        return cls(order, np.append(np.full(full, size), [rest] if rest else []).astype(np.int64))

    @classmethod
    def join(cls, parts: Sequence["Groups"]) -> "Groups":
        return cls(np.concatenate([part.order for part in parts]), np.concatenate([part.sizes for part in parts]))

    @property
    def starts(self) -> np.ndarray:
        return np.asarray(np.cumsum(self.sizes) - self.sizes)

    def members(self, index: int) -> np.ndarray:
        start = int(self.sizes[:index].sum())
        return self.order[start : start + self.sizes[index]]

    def pick(self, indices: np.ndarray) -> "Groups":
        """The batches at `indices`, in that order."""
        sizes = self.sizes[indices]
        shift = self.starts[indices] - (np.cumsum(sizes) - sizes)
        return Groups(self.order[np.repeat(shift, sizes) + np.arange(sizes.sum())], sizes)


@dataclass(frozen=True, eq=False)
class Samples:
    """A data set as lengths. `len()` gives the number of samples."""

    dims: tuple[str, ...]
    """Every dim, in the config's order."""
    fixed: dict[str, int]
    lengths: dict[str, np.ndarray]
    """For each dim that varies, each sample's length as the model gets it, before padding."""
    multiples: dict[str, int]
    """For each dim that varies, what a batch's length is padded up to a multiple of."""
    values: np.ndarray
    """What a budget counts: the first varying dim in its column's own unit, or else the first fixed dim."""
    rows: np.ndarray
    """Each sample's place in the file, from 0, counting those that were dropped."""
    names: Sequence[str] = ()
    """The id of each row of the file. Empty if it has none."""
    assumptions: tuple[str, ...] = ()
    """Sentences for the report: lengths that were made up, samples that were dropped."""
    doubts: tuple[Guess, ...] = ()
    """Sentences that say why the lengths may be too short, such as a wrong unit. They are not among `assumptions`."""
    memo: dict[Any, Any] = field(default_factory=dict, repr=False)
    """Orders that were worked out already, since a search forms the same run at many batch sizes."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def first(self) -> str | None:
        """The first dim that varies: the one that samplers sort by."""
        return next(iter(self.lengths), None)

    @property
    def sort_key(self) -> np.ndarray:
        return self.lengths[self.first] if self.first else np.ones(len(self), np.int64)

    @cached_property
    def ascending(self) -> np.ndarray:
        """The samples' indices, shortest first. Equals keep their order."""
        return np.argsort(self.sort_key, kind="stable")

    def padded(self, dim: str, lengths: Any) -> Any:
        """The padded length of a batch whose longest sample has the length `lengths`, which may be an array."""
        return -(-lengths // self.multiples[dim]) * self.multiples[dim]

    def select(self, keep: np.ndarray) -> "Samples":
        """The samples at which a boolean array is true. There may be none, and then no batches can be made."""
        lengths = {name: column[keep] for name, column in self.lengths.items()}
        return replace(self, lengths=lengths, values=self.values[keep], rows=self.rows[keep], memo={})

    def up_to(self, dim: str, length: int) -> "Samples":
        """The samples that are no longer than `length` in `dim`."""
        return self.select(self.lengths[dim] <= length)

    def id_of(self, index: int) -> str:
        row = int(self.rows[index])
        return (self.names[row] if len(self.names) else "") or f"row {row + 1}"

    def longest_ids(self, members: np.ndarray, most: int = 5) -> list[str]:
        """The ids of the samples that set a batch's shape: the longest in each dim, then the next longest."""
        by_length = members[np.argsort(-self.sort_key[members], kind="stable")[:most]]
        leaders = [members[column[members].argmax()] for column in self.lengths.values()]
        return [self.id_of(index) for index in dict.fromkeys(map(int, [*leaders, *by_length]))][:most]

    def shapes(self, groups: Groups) -> Columns:
        """The shape of each batch."""
        longest, totals, starts = {}, {}, groups.starts
        for name, column in self.lengths.items():
            ordered = column[groups.order]
            longest[name], totals[name] = np.maximum.reduceat(ordered, starts), np.add.reduceat(ordered, starts)
        return self.shapes_from(groups.sizes, longest, totals)

    def shapes_from(self, sizes: np.ndarray, longest: Columns, totals: Columns) -> Columns:
        """The shape of each batch, from its size and its longest and total length in each dim that varies."""
        shapes = {"batch": sizes}
        for name in self.dims:
            fixed = name in self.fixed
            length = np.full(len(sizes), self.fixed[name], np.int64) if fixed else self.padded(name, longest[name])
            total = length * sizes if fixed else totals[name]
            shapes |= {
                name: length,
                Suffix.TOTAL.of(name): total,
                Suffix.PADDED.of(name): (total < length * sizes).astype(np.int64),
            }
        return shapes
