"""Takes over the iteration of every `DataLoader`, and feeds the script from a `Feed`."""

import contextlib
import functools
import math
import operator
import re
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from oomcheck.guesses import Guess, doubt, spot_checked
from oomcheck.meta.call_sites import current_line
from oomcheck.meta.recorder import block_bytes, made_in
from oomcheck.meta.state import Tracing, untraced
from oomcheck.meta.storage import is_meta
from oomcheck.processes import cores
from oomcheck.run.batches import call_counts, contents, reading
from oomcheck.run.batches.feeds import Epoch, Feed, SeenLoader, StreamFeed, SurveyedFeed
from oomcheck.run.batches.findings import MOST_BATCHES, Findings, hashable
from oomcheck.run.batches.listed import Listed
from oomcheck.run.batches.orders import AT_LARGEST_BATCH, Tail, list_order
from oomcheck.run.batches.reading import DatasetChange
from oomcheck.run.batches.samples import describe_samples
from oomcheck.run.batches.shapes import Dims
from oomcheck.run.batches.shelf import Shelf, name_for
from oomcheck.run.batches.survey import Surveyor
from oomcheck.run.batches.watching import Watch
from oomcheck.trace.symbols import BATCH, dims_of
from oomcheck.tracing.dispatch.state import Dispatch
from oomcheck.tracing.variables.paths import Path

_MOST_BATCHES_READ, _MOST_ELEMENTS_READ = 5000, 2**29
"""Limits for one loader. Up to them each epoch whose shapes vary is read anew, and afterwards the latest serves."""
_SAMPLES_TO_BELIEVE = 4096
"""A dataset that draws random numbers is taken to give one shape once so many samples have had it."""
_BATCHES_TO_BELIEVE, _ELEMENTS_TO_BELIEVE = 16, 2**26
"""Large samples, such as pictures, take long to make. Of those, so much is enough."""
_ELEMENTS_AN_OPERATOR = 1024
"""Loading so many takes about as long as tracing one operator."""


class FeedListener(Protocol):
    def epoch_starts(self, feed: Feed) -> None: ...
    def fetching_from(self, feed: Feed) -> contextlib.AbstractContextManager[None]: ...


class Loaders:
    def __init__(
        self, tracing: Tracing, listener: FeedListener, seconds: float, progress: Callable[..., None], shelf: Shelf
    ) -> None:
        """`seconds` limits each survey."""
        self._tracing, self._listener, self._seconds = tracing, listener, seconds
        self.samples = 0
        """How many batches are enough, where not all are needed, as when the lengths come from a file."""
        self._progress = functools.partial(progress, untimed=True)
        self._shelf = shelf
        self._by_key: dict[Hashable, SeenLoader] = {}
        self._on_gpu: set[Hashable] = set()
        self._telling: dict[SeenLoader, reading.Telling] = {}
        self._settings: dict[Hashable, Hashable] = {}
        self._rises: dict[Hashable, dict[Path, int]] = {}
        """How far an epoch moves the counts that each loader's dataset and collator keep of their calls."""
        self._datasets: dict[int, object] = {}
        """The datasets, held so that no other object takes the `id` of one."""
        self._streams: list[tuple[StreamFeed, str]] = []
        self._tails: list[tuple[Feed, Tail, str]] = []
        self.loaders: list[SeenLoader] = []
        self.epochs: list[Epoch] = []

    def iterate(self, source: DataLoader[Any]) -> Iterator[Any]:
        """The iterator that the script gets in place of the loader's own."""
        dataset, line = source.dataset, current_line()
        self._datasets[id(dataset)] = dataset
        # The Trainer wraps a Hugging Face dataset anew for each evaluation, and its fingerprint stays.
        identity = getattr(dataset, "_fingerprint", None) or id(dataset)
        key: Any = identity, source.batch_size, type(source.collate_fn)
        with untraced(), torch.device("cpu"):
            iterator = _Batches(source)
        if isinstance(dataset, IterableDataset):
            feed: Feed | None = self._stream(key, source, line)
        elif isinstance(dataset, Listed):
            feed = self._listed(dataset, source)
        else:
            try:
                feed = self._surveyed(key, source, line)
            except _OnGpu:
                self._on_gpu.add(key)
                feed = self._surveyed(key, source, line)
            self._settings[key] = _settings_of(source)  # only now, since a dataset may keep what it last read
        if feed is None:
            return iter(())
        self._listener.epoch_starts(feed)
        is_own = not source.num_workers and key not in self._on_gpu  # workers have copies, which no change reaches
        if isinstance(feed, SurveyedFeed) and feed.loader in self._telling and is_own:
            feed.watch = Watch(source, self._telling[feed.loader])
        in_process = isinstance(feed, StreamFeed) and not source.num_workers  # it may make tensors on the GPU
        iterator.feed, iterator.fetch = feed, functools.partial(self._next, feed, in_process or key in self._on_gpu)
        return iterator

    def _next(self, feed: Feed, is_traced: bool) -> Any:
        with self._listener.fetching_from(feed), contextlib.nullcontext() if is_traced else untraced():
            return feed.next()

    def _stream(self, key: Hashable, source: DataLoader[Any], line: str) -> Feed:
        if key not in self._by_key:
            self.loaders.append(self._by_key.setdefault(key, SeenLoader(Dims(None))))
        feed = StreamFeed(source, self._by_key[key], self._seconds, self._progress)
        # One that ran out of time in an earlier pass is a doubt in any case, and would take that time again.
        if (latest := self._shelf.find(name_for("stream", line, len(self._streams)))) is not None:
            feed.items.worth_drawing = latest
        self._streams.append((feed, line))
        return feed

    def _listed(self, dataset: Listed, source: DataLoader[Any]) -> Feed:
        if dataset.role not in self._by_key:
            self.loaders.append(self._by_key.setdefault(dataset.role, SeenLoader(dataset.dims)))
        loader = self._by_key[dataset.role]
        if not loader.surveys or loader.surveys[-1].found is not dataset.found:
            loader.surveys.append(Epoch(len(self.epochs), dataset.found, dataset.dims))
            self.epochs.append(loader.surveys[-1])
        return SurveyedFeed(source, loader, loader.surveys[-1])

    def _surveyed(self, key: Hashable, source: DataLoader[Any], line: str) -> Feed | None:
        """The feed of a dataset with indices, after a survey if the epoch needs one. None for an empty epoch."""
        loader, on_gpu = self._by_key.get(key), key in self._on_gpu
        with self._tracing.recorder.forgetting() if on_gpu else _on_cpu():
            settings = _settings_of(source)
            call_counts.move(source, rises := self._rises.get(key, {}), 1)  # to where this epoch leaves them
            change = self._change_in(loader, source) if loader else DatasetChange.SHAPES
            (found, tail), is_changed = list_order(source), self._settings.get(key) != settings
            if (
                loader
                and change is DatasetChange.NONE
                and not self._is_worth_reading(source, loader, found, is_changed=is_changed)
            ):
                return self._feed(source, loader, tail, line)
            call_counts.move(source, rises, -1)
            if not found.order:
                return None
            self._read(key, source, found, line, settings)
            dims = Dims.of([*found.descriptions.values(), *(described for described, _ in found.worst)])
            if loader is None or change is DatasetChange.SHAPES or loader.dims != dims:
                loader = self._by_key[key] = SeenLoader(dims)
                self.loaders.append(loader)
            if loader not in self._telling or change is DatasetChange.VALUES:
                assert found.telling
                self._telling[loader] = found.telling
        self._add_epoch(loader, source, Epoch(len(self.epochs), found, dims), line, on_gpu=on_gpu)
        return self._feed(source, loader, tail, line)

    def _read(self, key: Hashable, source: DataLoader[Any], found: Findings, line: str, settings: Hashable) -> None:
        """Fills in the findings. Raises `_OnGpu` if the loader turns out to make tensors there."""
        assert found.order
        counts, probe = call_counts.counts_of(source), reading.probe(source, found.order[0])
        is_counting, on_gpu = call_counts.rises(counts, call_counts.counts_of(source), 1), key in self._on_gpu
        surveyor = self._surveyor(source, found, on_gpu=on_gpu)
        if (is_partial := on_gpu or self.samples) or is_counting:  # then each pass reads it anew
            surveyor.run(None if is_partial else self._shelf, other_ranks=_has_other_ranks(), first=probe)
        else:
            order = zlib.crc32(repr(found.order).encode())
            first = probe.sizes, probe.draws
            name = name_for("epoch", line, len(self.epochs), settings, order, first, self._tracing.ranks.own)
            surveyor.run_or_recall(self._shelf, name, other_ranks=_has_other_ranks(), first=probe)
        self._rises[key] = call_counts.rises(counts, call_counts.counts_of(source), len(found.order))
        if not on_gpu and any(map(_is_meta_tensor, contents.arrays_in(next(iter(found.kept.values()))))):
            raise _OnGpu

    def _add_epoch(self, loader: SeenLoader, source: DataLoader[Any], epoch: Epoch, line: str, *, on_gpu: bool) -> None:
        """Records an epoch that has just been read, with what that has cost and what it leaves open."""
        found = epoch.found
        if on_gpu:
            found.kept = {}  # each batch is made anew, so that what making it takes on the card counts
            self._doubt_workers(source, found, line)
        else:
            with untraced():
                epoch.samples = describe_samples(source, epoch)
        if loader.surveys:  # the first is needed in any case
            loader.surveys[-1].found.kept = {}  # an iterator that is still open reads its batches anew
            read = sum(each.elements for each in found.descriptions.values())
            self._tracing.part(Dispatch).operators += read // _ELEMENTS_AN_OPERATOR
        loader.surveys.append(epoch)
        self.epochs.append(epoch)
        if not found.complete and not self.samples:
            self._tracing.guess(_cut_short(found.reached, line))
        if found.stands_for is not None:
            what = f"The sizes of the samples of the loader at {line} were taken from their files' headers."
            what += " The largest batches and a spread of the rest were loaded, and bore them out."
            self._tracing.guess(spot_checked(what, line=line, key="data"))

    def _doubt_workers(self, source: DataLoader[Any], found: Findings, line: str) -> None:
        """Raises a doubt for the workers of a loader that uses the GPU.

        Here it runs in the script's process, but each real worker has a context and a cache.
        """
        if not source.num_workers:
            return
        recorder, start = self._tracing.recorder, len(self._tracing.recorder.events)
        with recorder.forgetting():
            reading.probe(source, found.heaviest)
            each = sum(map(block_bytes, made_in(recorder.events[start:]))) * (1 + (source.prefetch_factor or 0))
        what = f"The workers of the loader at {line} use the GPU, and each takes memory of its own there."
        guess = doubt(what, "Make the batches on the CPU, or set `num_workers` to 0.", line=line)
        self._tracing.guess(guess, source.num_workers * (self._tracing.gpu.overhead_bytes + each))

    def _feed(self, source: DataLoader[Any], loader: SeenLoader, tail: Tail | None, line: str) -> Feed:
        feed = SurveyedFeed(source, loader, loader.surveys[-1])
        if tail:
            self._tails.append((feed, tail, line))
        return feed

    def _surveyor(self, source: DataLoader[Any], found: Findings, *, on_gpu: bool) -> Surveyor:
        seconds, most = (math.inf, self.samples) if self.samples else (self._seconds, MOST_BATCHES)
        return Surveyor(source, found, seconds, self._progress, workers=0 if on_gpu else cores(), most=most)

    def _change_in(self, loader: SeenLoader, source: DataLoader[Any]) -> DatasetChange:
        """How the script has changed its dataset or its transform since the survey, as progressive resizing does."""
        length = reading.length_of(source)
        if math.isfinite(length) and length != loader.surveys[-1].found.length:
            return DatasetChange.SHAPES
        try:
            return self._telling[loader].change_in(source)
        except LookupError:
            return DatasetChange.SHAPES

    def _has_one_shape(self, loader: SeenLoader) -> bool:
        """Whether all the loader's batches are taken to have one shape.

        A rare draw may not have come up yet in a small dataset.
        """
        if loader.surveys[-1].varies or not self._telling[loader].probe.draws:
            return not loader.surveys[-1].varies
        tables = [epoch.shapes for epoch in loader.surveys]
        joined = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        read = [each for epoch in loader.surveys for each in epoch.found.descriptions.values()]
        is_much = len(read) >= _BATCHES_TO_BELIEVE and sum(each.elements for each in read) >= _ELEMENTS_TO_BELIEVE
        is_enough = is_much or joined[BATCH].sum() >= _SAMPLES_TO_BELIEVE
        return is_enough and not any(np.ptp(joined[name]) for name in dims_of(joined))

    def _is_worth_reading(
        self, source: DataLoader[Any], loader: SeenLoader, found: Findings, *, is_changed: bool
    ) -> bool:
        """Whether an epoch may hold a batch unlike those so far. In any random order, the worst possible bounds all."""
        earlier, has_one_shape = [each.found for each in loader.surveys], self._has_one_shape(loader)
        if found.largest_batch > max(each.largest_batch for each in earlier):
            return True
        # Each epoch deals a rank other samples, and the first survey has stood for those.
        if earlier[-1].complete and not _has_other_ranks() and self._brings_new_samples(source, loader, found):
            return True
        if not earlier[-1].complete or (has_one_shape and not is_changed):
            return False
        if not (found.shuffled or has_one_shape or _has_same_batches(found, earlier[-1])):
            return True
        repeats = (
            len(earlier) > 1
            and not (is_changed or self._telling[loader].probe.draws)
            and found.order == earlier[-1].order
            and earlier[-1].descriptions == earlier[-2].descriptions
        )
        if repeats or earlier[-1].stands_for is not None or sum(each.length for each in earlier) > _MOST_BATCHES_READ:
            return False
        elements = sum(described.elements for each in earlier for described in each.descriptions.values())
        return elements <= _MOST_ELEMENTS_READ

    def _brings_new_samples(self, source: DataLoader[Any], loader: SeenLoader, found: Findings) -> bool:
        """Whether an epoch starts with samples that no survey has measured, and they may be larger than all so far."""
        first = found.order[0] if found.order and source.batch_sampler is not None else ()
        if not (indices := hashable(first)) or not all(isinstance(each, int | tuple) for each in indices):
            return False
        new = set(indices)
        for epoch in loader.surveys:
            measured = epoch.found.indices or chain.from_iterable(map(hashable, epoch.found.order or ()))
            if not (new := new.difference(measured)):
                return False
        if loader.surveys[-1].varies and all(type(each) is int for each in new):
            return True
        return any(map(operator.gt, reading.probe(source, first).sizes, self._telling[loader].largest))

    def finish(self) -> None:
        """Checks the orders that were listed in part, and gives each stream the table of the batches that were run."""
        for fed, tail, line in self._tails:
            with untraced():
                guess = tail.doubt_after(fed.next_place, line, self._seconds)
            if guess:
                self._tracing.guess(guess)
        self._doubt_unlisted_batches()
        for number, (feed, line) in enumerate(self._streams):
            found = feed.found
            if feed.items.is_too_slow and not self.samples:
                self._tracing.guess(_cut_short(f"{len(found.descriptions):,} batches", line))
                self._shelf.keep(name_for("stream", line, number), feed.items.latest_record)
            if found.descriptions:
                feed.loader.dims = Dims.of(list(found.descriptions.values()))
                feed.epoch = Epoch(len(self.epochs), found, feed.loader.dims)
                feed.loader.surveys.append(feed.epoch)
                self.epochs.append(feed.epoch)

    def _doubt_unlisted_batches(self) -> None:
        """Raises a doubt if a sampler was changed within an epoch, to batches larger than any that a survey listed."""
        for loader in (each for each in self.loaders if each.unlisted_batch):
            alike = (each for each in self.loaders if each.trains == loader.trains)
            if loader.unlisted_batch > max(epoch.found.largest_batch for each in alike for epoch in each.surveys):
                what = f"Within an epoch the script sets its sampler to batches of {loader.unlisted_batch:,} samples."
                self._tracing.guess(doubt(f"{what} Those were not traced.", AT_LARGEST_BATCH))


def _settings_of(source: DataLoader[Any]) -> Hashable:
    return contents.settings_of((source.dataset, source.collate_fn))


def _has_same_batches(first: Findings, second: Findings) -> bool:
    """Whether two epochs hold the same batches in any order, as under a sampler that sorts into buckets once."""
    return first.order == second.order or Counter(map(repr, first.order or ())) == Counter(
        map(repr, second.order or ())
    )


def _cut_short(reached: str, line: str) -> Guess:
    what = f"The survey of the loader at {line} stopped after {reached}, so a larger one may come."
    way = "Raise `survey_timeout`, or give the lengths under `data` and `dims`."
    return doubt(what, way, line=line, key="survey_timeout")


class _OnGpu(Exception):
    """The loader makes tensors on the GPU, so it has to run under the tracer."""


class _Batches(_BaseDataLoaderIter):
    """PyTorch's own class, with all its attributes, and with a feed in place of its workers."""

    feed: Feed | None = None
    fetch: Callable[[], Any]

    def __next__(self) -> Any:
        batch = self.fetch()
        self._num_yielded = self.feed.next_place if self.feed else 0
        return batch

    next = __next__

    def __del__(self) -> None:
        if self.feed and not self.feed.ended:  # as after `next(iter(loader))`, or a `break`
            self.feed.ended, self.feed.abandoned = True, True
            self.feed.close()


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    """Turns the tracer off, and raises `_OnGpu` in place of an error that speaks of the GPU."""
    try:
        with untraced():
            yield
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        if re.search(r"cuda|nvidia|\bmeta\b|no trace", str(error), re.IGNORECASE):
            raise _OnGpu from error
        raise


def _is_meta_tensor(found: tuple[str, Any]) -> bool:
    return isinstance(found[1], torch.Tensor) and is_meta(found[1])


def _has_other_ranks() -> bool:
    return torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
