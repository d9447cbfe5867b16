"""Stands in for a loader's iterator. It hands the script a few chosen batches, and passes over the rest."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from oomcheck.meta.state import Tracing
from oomcheck.script import batches, survey
from oomcheck.script.batches import Description
from oomcheck.script.shapes import Dims
from oomcheck.script.survey import Findings
from oomcheck.trace import stand_ins
from oomcheck.trace.symbols import BATCH

_SHORT_REST = 3
"""With so few batches left, the epoch's own are fed whatever else is wanted."""


@dataclass(eq=False)
class Loader:
    """One of the script's loaders, over all its epochs."""

    number: int
    dims: Dims
    heaviest: tuple[Description, Any]
    """The same batch in every epoch, so that steps can be compared from one to the next."""
    surveys: list["Epoch"] = field(default_factory=list)
    trains: bool | None = None
    """None until a step has used it."""
    secondary: bool = False
    """Whether its batches go into the same steps as another loader's. It is then always fed its heaviest."""
    extra_steps: int = 0
    """Those that were traced only for the sake of their shapes."""


@dataclass(eq=False)
class Epoch:
    number: int
    found: Findings
    shapes: dict[str, np.ndarray]
    """A row for each listed batch, then one for each of the worst possible."""
    listed: int
    described_at: np.ndarray
    """For each listed batch, the place of the one whose shape it has. That is its own if it was surveyed."""


class Fed(NamedTuple):
    """A batch that the script was given."""

    feed: "Feed"
    place: int
    example: dict[str, int]
    symbols: dict[str, str]
    """For each of the trace's symbols that stands for one of its sizes, the name of that dim."""
    heaviest: bool
    wanted: bool
    skip: Any
    """What the pacer asked to have passed over just before it."""


class Feed:
    def __init__(
        self, source: DataLoader[Any], loader: Loader, epoch: Epoch, tracing: Tracing, *, symbolic: bool
    ) -> None:
        self.source, self.loader, self.epoch = source, loader, epoch
        self._tracing, self._symbolic = tracing, symbolic
        self.next_place = 0
        self.waiting: deque[Fed] = deque()
        """Fetched, and not yet used by a step."""
        self.wanted: deque[int] = deque()
        """Rows to feed next, in place of the epoch's own."""
        self.probing = False
        """Whether to feed the heaviest batch, until the pacer has seen two cycles alike."""
        self.skip: Any = None
        self._feeds_wanted = False
        self.depth: int | None = None
        """How many batches the script fetches ahead."""
        self.ended = self.abandoned = self.asked_after_last_step = False

    @property
    def remaining(self) -> float:
        return self.epoch.found.length - self.next_place

    def pass_over(self, count: int, skip: Any) -> None:
        self.next_place += count
        self.skip = skip

    def real_batch(self) -> tuple[Description, Any]:
        """The next batch to feed. Call it with the tracer off, unless the dataset is on the GPU."""
        self._feeds_wanted = False
        if self.loader.secondary or (self.probing and self.next_place and self.remaining > _SHORT_REST):
            described, batch = self.loader.heaviest
        elif self.wanted and self.remaining > 1:
            described, batch = self._at_row(self.wanted.popleft())
            self._feeds_wanted = True
        else:
            described, batch = self._at_row(self.next_place % self.epoch.listed)
        return described, batches.fresh_copy(batch)

    def hand_over(self, described: Description, batch: Any) -> Any:
        """Gives the batch symbolic sizes if it can take them, and notes that it waits for its step."""
        dims, symbols = self.loader.dims, dict[str, str]()
        example = dims.shape(described)
        if (
            self._symbolic
            and dims.of_sizes is not None
            and described.plain
            and len(described.sizes) == len(dims.of_sizes)
        ):
            sizes = [
                self._symbol(name, size, symbols) for name, size in zip(dims.of_sizes, described.sizes, strict=True)
            ]
            batch = batches.with_symbols(batch, sizes)
        self.waiting.append(
            Fed(
                self,
                self.next_place,
                example,
                symbols,
                described is self.loader.heaviest[0],
                self._feeds_wanted,
                self.skip,
            )
        )
        self.next_place, self.skip = self.next_place + 1, None
        return batch

    def _symbol(self, dim: str | None, size: int, symbols: dict[str, str]) -> Any:
        """Each value of a dim is a symbol of its own, since one pass meets many shapes. A size of 1 broadcasts."""
        if dim is None or size < 2:
            return size
        name = f"{dim}@{self.loader.number}={size}"
        symbols[name], self._tracing.shape[name] = dim, size
        value = self._tracing.algebra.symbol(name, size).value
        bool(value >= 2)
        return value

    def _at_row(self, row: int) -> tuple[Description, Any]:
        found = self.epoch.found
        if row >= self.epoch.listed:
            return found.worst[row - self.epoch.listed]
        place = int(self.epoch.described_at[row])
        if place not in found.kept:
            alike = (
                other for other in found.kept if found.descriptions[other].sizes == found.descriptions[place].sizes
            )
            place = next(alike, place if found.order is not None else self._kept_above(place))
        if place in found.kept:
            return found.descriptions[place], found.kept[place]
        assert found.order is not None
        batch = survey.fetch(self.source, found.order[place])
        return batches.describe(batch, found.descriptions[place].samples), batch

    def _kept_above(self, place: int) -> int:
        """A stream cannot be read again, so the smallest batch at hand that is no smaller stands in."""
        found = self.epoch.found
        larger = [
            other for other in found.kept if found.descriptions[other].elements >= found.descriptions[place].elements
        ]
        return min(larger, key=lambda other: found.descriptions[other].elements)


def tabulate(number: int, found: Findings, dims: Dims) -> Epoch:
    """Batches that the survey did not reach take the shape of the nearest one before them that it did."""
    places = np.array(sorted(found.descriptions))
    listed = len(found.order) if found.order is not None else len(places)
    described_at = places[np.searchsorted(places, np.arange(listed), side="right") - 1]
    table = dims.table([*(found.descriptions[place] for place in places.tolist()), *(each for each, _ in found.worst)])
    rows = np.concatenate([np.searchsorted(places, described_at), np.arange(len(places), len(table[BATCH]))])
    return Epoch(number, found, {name: column[rows] for name, column in table.items()}, listed, described_at)


def heaviest_of(source: DataLoader[Any], epoch: Epoch) -> tuple[Description, Any]:
    found = epoch.found
    weights = stand_ins.weight(epoch.shapes)[: epoch.listed]
    place = int(epoch.described_at[weights.argmax()])
    if place not in found.kept and found.order is None:
        place = max(found.kept, key=lambda kept: (found.descriptions[kept].elements, found.descriptions[kept].content))
    if place in found.kept:
        return found.descriptions[place], found.kept[place]
    assert found.order is not None
    batch = survey.fetch(source, found.order[place])
    return batches.describe(batch, found.descriptions[place].samples), batch


def all_alike(epoch: Epoch) -> bool:
    """Whether feeding the heaviest batch would be no different from feeding any other full one."""
    return not any(np.ptp(column[: max(epoch.listed - 1, 1)]) for column in epoch.shapes.values())
