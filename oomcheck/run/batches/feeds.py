"""Gives the script the batches of one pass over a loader, and passes over those that a jump skips."""

import functools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from oomcheck.meta.state import untraced
from oomcheck.run.batches import contents, reading
from oomcheck.run.batches.contents import Description
from oomcheck.run.batches.drawing import Drawn
from oomcheck.run.batches.findings import MOST_BATCHES, Findings
from oomcheck.run.batches.records import EpochRecords
from oomcheck.run.batches.shapes import Dims, lengths_vary
from oomcheck.run.batches.watching import SamplerWatch, Watch
from oomcheck.trace.script import SampleFacts
from oomcheck.trace.symbols import BATCH, Shape, weight

UNREADABLE_BATCH = "oomcheck_batch"
"""The attribute of an error that says which batch of an epoch raised it, from 1."""
_WARM_UP = 3
"""The first batches make the optimizer's state, and show whether a trace holds at other shapes."""


class Thrift(IntEnum):
    """Which steps get their own batch, where each needs a trace. The others get one usual batch."""

    NONE = 0
    RECORDS = 1
    """Those whose batch is larger than all before it."""
    LARGEST = 2
    """Only those with the largest batches of the epoch."""
    NO_RECORDS = 3
    """None, since an earlier epoch has run the large batches."""


@dataclass(eq=False)
class SeenLoader:
    """One of the script's loaders, over all its epochs."""

    dims: Dims
    surveys: list["Epoch"] = field(default_factory=list)
    trains: bool | None = None
    """None until a step has used it."""
    secondary: bool = False
    """Whether its batches go into the same steps as another loader's."""
    holds_at: Callable[[Shape], bool] = lambda shape: False
    """Whether the latest of its steps could be replayed at another shape."""
    reads_counts: bool = False
    """Whether each of its batches needs a trace of its own, as when a model reads counts from it."""
    thrift: Thrift = Thrift.NONE
    unlisted_batch: int = 0
    """The most samples in a batch after the script changed the sampler within an epoch."""


class Epoch:
    """The shape of each batch of an epoch.

    An unread batch takes that of a batch like it, or of the nearest before it.
    """

    def __init__(self, number: int, found: Findings, dims: Dims) -> None:
        self.number, self.found, self.totals = number, found, dims.totals
        self.samples: SampleFacts | None = None
        places = np.array(sorted(found.descriptions))
        described = [found.descriptions[place] for place in places.tolist()]
        self.listed = len(found.order) if found.order is not None else len(places)
        before = places[np.searchsorted(places, np.arange(self.listed), side="right") - 1]
        self._described_at = before if found.stands_for is None else found.stands_for
        table = dims.table([*described, *(each for each, _ in found.worst)])
        rows = np.concatenate([np.searchsorted(places, self._described_at), np.arange(len(places), len(table[BATCH]))])
        self.shapes = {name: column[rows] for name, column in table.items()}
        """A row for each listed batch, then one for each of the worst possible."""
        self.varies = lengths_vary(self.shapes)
        weights = weight(table).tolist()
        # Where the shapes differ, they say far more than what is in them.
        exact = {"weight", *described[0].of_shape} if self.varies else None
        records = EpochRecords.of(lambda at: described[at].measures_with(weight=weights[at]), len(described), exact)
        self.records, self.large_records, self.largest = (places[rows] for rows in records)
        self.times_fed = 0

    def batch_at(self, source: DataLoader[Any], place: int) -> tuple[Description, Any]:
        """The batch for a place in the epoch, with its description: a copy if it was kept, or else read anew."""
        found = self.found
        place = place if place in found.unreadable else int(self._described_at[place % self.listed])
        if place in found.kept:
            return found.descriptions[place], contents.fresh_copy(found.kept[place])
        assert found.order is not None
        batch = reading.fetch(source, found.loaded_as.get(place, found.order[place]))
        return contents.describe(batch, int(self.shapes[BATCH][place])), batch

    @functools.cached_property
    def usual(self) -> int:
        """The place of a full batch of middling weight."""
        places = np.array([place for place in self.found.descriptions if place in self.found.kept] or [0])
        places = places[self.shapes[BATCH][places] >= np.median(self.shapes[BATCH][places])]
        return int(places[np.abs(weight(self.shapes)[places] - np.median(weight(self.shapes)[: self.listed])).argmin()])

    @functools.cached_property
    def worst_at(self) -> dict[int, tuple[Description, Any]]:
        """The worst possible batches, by the places of the light ones that they may be run in place of."""
        worst = sorted(self.found.worst, key=lambda each: -each[0].elements)
        return dict(zip(self._lightest(len(worst)), worst, strict=False))

    def _lightest(self, count: int) -> list[int]:
        """The places of the full batches that matter least, after the first few if there are enough.

        The very first comes last, since its step finds no optimizer state.
        """
        weights = weight(self.shapes)[: self.listed]
        first = _WARM_UP if self.listed > _WARM_UP + count + 1 else 0
        full = np.flatnonzero(
            (self.shapes[BATCH][: self.listed] == self.shapes[BATCH].max()) & (weights < weights.max())
        )
        full = full[full >= first]
        return sorted(full[np.argsort(weights[full], kind="stable")[:count]].tolist(), key=lambda place: not place)


class Fed(NamedTuple):
    """A batch that the script was given."""

    feed: "Feed"
    place: int
    shape: Shape
    is_worst: bool = False
    """Whether it is one that only another order would make, and took the place of a light one."""


class Feed(ABC):
    epoch: Epoch | None = None

    def __init__(self, source: DataLoader[Any], loader: SeenLoader) -> None:
        self.source, self.loader = source, loader
        self.next_place = 0
        self.waiting: deque[Fed] = deque()
        """Fetched, and not yet used by a step."""
        self.depth: int | None = None
        """How many batches the script fetches ahead."""
        self.ended = self.abandoned = self.asked_after_last_step = False

    @property
    @abstractmethod
    def remaining(self) -> float: ...

    @abstractmethod
    def _next(self) -> tuple[Fed, Any]: ...

    def close(self) -> None:  # noqa: B027 (only a stream has anything to end)
        """Is called when the script has let go of its iterator."""

    def next(self) -> Any:
        """The next batch, or StopIteration. Call it with the tracer off, unless the dataset is on the GPU."""
        try:
            fed, batch = self._next()
        except StopIteration:
            self.ended = True
            raise
        self.waiting.append(fed)
        self.next_place += 1
        return batch


class SurveyedFeed(Feed):
    """For a dataset with indices, whose batches the survey has read."""

    epoch: Epoch

    def __init__(self, source: DataLoader[Any], loader: SeenLoader, epoch: Epoch) -> None:
        super().__init__(source, loader)
        self.epoch = epoch
        self.wanted: set[int] = set()
        """The places of the batches that have to be run, though they set no record."""
        self.watch: Watch | None = None
        self._sampler = SamplerWatch(source)
        epoch.times_fed += 1
        if epoch.times_fed == 1:
            loader.thrift = min(loader.thrift, Thrift.LARGEST)

    @property
    def remaining(self) -> float:
        return self.epoch.found.length - self.next_place

    @property
    def _passes_records(self) -> bool:
        return self.loader.thrift is Thrift.NO_RECORDS

    def _next(self) -> tuple[Fed, Any]:
        if self.remaining <= 0:
            raise StopIteration
        self.loader.unlisted_batch = max(self.loader.unlisted_batch, self._sampler.batch_after_change())
        if self.watch and self.watch.sees_other_batches(self.next_place):
            self.epoch.found.kept, self.watch = {}, None  # so each is read anew
        if worst := self._due_worst(self.next_place):
            return Fed(self, self.next_place, self.loader.dims.shape(worst[0]), True), contents.fresh_copy(worst[1])
        # The last may be short, and the script's counters follow that.
        is_spare = self.loader.thrift and self.remaining > 1 and self.room(coarse=True) > 0
        try:
            described, batch = self.epoch.batch_at(self.source, self.epoch.usual if is_spare else self.next_place)
        except Exception as error:
            self.next_place += 1  # as in a real loader, a script that catches this goes on with the next batch
            vars(error)[UNREADABLE_BATCH] = self.next_place
            raise
        return Fed(self, self.next_place, self.loader.dims.shape(described)), batch

    def _due_worst(self, place: int) -> tuple[Description, Any] | None:
        """The worst possible batch to run at this place, if any.

        It is run only where the replay cannot work it out from a trace.
        """
        worst = self.epoch.worst_at.get(place)
        is_due = worst and not self._passes_records and not self.loader.holds_at(self.loader.dims.shape(worst[0]))
        return worst if is_due else None

    def note_change(self) -> None:
        """Asks for the heaviest batch left: the steps have changed, so earlier records do not stand for it."""
        if len(weights := weight(self.epoch.shapes)[self.next_place : self.epoch.listed]):
            self.wanted.add(self.next_place + int(weights.argmax()))

    def room(self, *, coarse: bool, is_costly: bool = False) -> float:
        """How many batches lie before the next that has to be run.

        `coarse` passes over slightly larger ones. It leaves only the largest of an evaluation, and of an epoch that has
        come twice. Where landings are costly, that is so in all but the loader's first epoch.
        """
        epoch = self.epoch
        only_largest = epoch.times_fed > 2 or self.loader.thrift >= Thrift.LARGEST or self.loader.trains is False
        only_largest |= is_costly and sum(each.times_fed for each in self.loader.surveys) > 1
        places = epoch.records if not coarse else epoch.largest if only_largest else epoch.large_records
        later = [] if self._passes_records else places[np.searchsorted(places, self.next_place) :][:1].tolist()
        later += [place for place in epoch.worst_at if place >= self.next_place and self._due_worst(place)]
        later += [place for place in (*self.epoch.found.unreadable, *self.wanted) if place >= self.next_place]
        return min(later, default=math.inf) - self.next_place


class StreamFeed(Feed):
    """For an iterable dataset, which is read only as far as the script takes it."""

    def __init__(
        self, source: DataLoader[Any], loader: SeenLoader, seconds: float, progress: Callable[..., None]
    ) -> None:
        super().__init__(source, loader)
        self.found, self._stream = Findings(reading.length_of(source), None), _stream_of(source)
        self.items = Drawn(self._stream, lambda item: item[1].measures_with(), seconds)
        total = int(self.found.length) if math.isfinite(self.found.length) else None
        self.items.on_dropped = lambda count: progress("Reading the stream", count, total)

    def close(self) -> None:
        self._stream.close()

    @property
    def remaining(self) -> float:
        return (
            0
            if self.ended
            else self.found.length - self.next_place
            if self.found.length > self.next_place
            else math.inf
        )

    def _next(self) -> tuple[Fed, Any]:
        try:
            batch, described = next(self.items)
        except StopIteration:
            self.found.length, self.found.complete = self.next_place, True
            raise
        if len(self.found.descriptions) < MOST_BATCHES:
            self.found.descriptions[len(self.found.descriptions)] = described
        return Fed(self, self.next_place, {BATCH: described.samples}), batch


def _stream_of(source: DataLoader[Any]) -> Generator[tuple[Any, Description], None, None]:
    with reading.reading(source, None, source.num_workers) as reader:
        for batch, sizes in reader:
            with untraced():
                described = contents.describe(batch, len(sizes) or None)
            yield batch, described
