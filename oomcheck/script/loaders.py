"""Takes over the iteration of every `DataLoader`: surveys it, and then feeds the script from a `Feed`."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from oomcheck.guesses import doubt
from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import Tracing, untraced
from oomcheck.meta.storage import is_meta
from oomcheck.script import batches, feeds, survey
from oomcheck.script.feeds import Epoch, Feed, Loader
from oomcheck.script.shapes import Dims, lengths_vary
from oomcheck.script.survey import Findings, Surveyor

_SHORT_EPOCH = 1000
"""Batches. A loader whose shapes vary is surveyed again for each traced epoch if it is no longer than this."""
_SAMPLE = 64
"""The batches that show a loader's structure, where the lengths come from a file."""


class FeedListener(Protocol):
    def epoch_starts(self, feed: Feed) -> None: ...
    def fetching_from(self, feed: Feed) -> contextlib.AbstractContextManager[None]: ...


class Loaders:
    def __init__(
        self,
        tracing: Tracing,
        listener: FeedListener,
        seconds: float | None,
        progress: Callable[..., None],
        *,
        symbolic: bool,
    ) -> None:
        """`seconds` limits each survey. None says that the lengths come from a file, so that a sample is enough."""
        self._tracing, self._listener, self._seconds, self._symbolic = tracing, listener, seconds, symbolic
        self._progress = functools.partial(progress, "Surveying the batches", untimed=True)
        self._by_key: dict[object, Loader] = {}
        self._on_gpu: set[object] = set()
        self._datasets: list[object] = []
        """Held, so that no other takes the `id` of one."""
        self.loaders: list[Loader] = []
        self.epochs: list[Epoch] = []

    def iterate(self, source: DataLoader[Any]) -> Iterator[Any]:
        dataset, line = source.dataset, current_line()
        self._datasets.append(dataset)
        # The Trainer wraps a Hugging Face dataset anew for each evaluation, and its fingerprint stays.
        key = getattr(dataset, "_fingerprint", None) or id(dataset), source.batch_size, type(source.collate_fn)
        with untraced():
            found = survey.list_order(source)
        try:
            opened = self._open(key, source, found, line)
        except _OnGpu:
            self._on_gpu.add(key)
            opened = self._open(key, source, replace(found, descriptions={}, kept={}, worst=[]), line)
        if opened is None:
            return iter(())
        feed = Feed(source, *opened, self._tracing, symbolic=self._symbolic)
        self._listener.epoch_starts(feed)
        return _Batches(functools.partial(self._next, feed, key in self._on_gpu), feed)

    def _next(self, feed: Feed, on_gpu: bool) -> Any:
        with self._listener.fetching_from(feed):
            if feed.remaining <= 0:
                feed.ended = True
                raise StopIteration
            with contextlib.nullcontext() if on_gpu else untraced():
                described, batch = feed.real_batch()
            return feed.hand_over(described, batch)

    def _open(self, key: object, source: DataLoader[Any], found: Findings, line: str) -> tuple[Loader, Epoch] | None:
        loader, on_gpu = self._by_key.get(key), key in self._on_gpu
        with self._tracing.recorder.forgetting() if on_gpu else _on_cpu():
            if loader and _is_unchanged(loader.surveys[-1], source, found):
                return loader, loader.surveys[-1]
            seconds, most = (self._seconds, survey.MOST_BATCHES) if self._seconds else (math.inf, _SAMPLE)
            workers = 0 if on_gpu else os.cpu_count() or 1
            surveyor = Surveyor(source, found, seconds, self._progress, workers=workers, most=most)
            surveyor.run(other_ranks=_has_other_ranks())
            if not found.descriptions:
                return None
            if not on_gpu and any(map(_is_ours, batches.arrays_in(next(iter(found.kept.values()))))):
                raise _OnGpu
            dims = Dims.of([*found.descriptions.values(), *(described for described, _ in found.worst)])
            epoch = feeds.tabulate(len(self.epochs), found, dims)
            if loader is None or loader.dims != dims or not lengths_vary(epoch.shapes):
                loader = self._by_key[key] = Loader(len(self.loaders), dims, feeds.heaviest_of(source, epoch))
                self.loaders.append(loader)
        loader.surveys.append(epoch)
        self.epochs.append(epoch)
        self._say_what_was_left(epoch, line)
        return loader, epoch

    def _say_what_was_left(self, epoch: Epoch, line: str) -> None:
        found = epoch.found
        if found.complete or self._seconds is None:
            return
        of_all = "" if math.isinf(found.length) else f" of {int(found.length):,}"
        read = f"The survey of the loader at {line} stopped after {len(found.descriptions):,}{of_all} batches"
        way = "Raise `survey_timeout`, or give the lengths under `data` and `dims`."
        self._tracing.guess(doubt(f"{read}, so a larger one may come.", way, line=line, key="survey_timeout"))


class _OnGpu(Exception):
    """The loader makes tensors on the GPU, so it has to run under the tracer."""


class _Batches:
    def __init__(self, fetch: Callable[[], Any], feed: Feed) -> None:
        self._fetch, self._feed = fetch, feed

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        return self._fetch()

    next = __next__

    def __len__(self) -> int:
        return len(self._feed.source)

    def __del__(self) -> None:
        if not self._feed.ended:  # as after `next(iter(loader))`, or a `break`
            self._feed.ended, self._feed.abandoned = True, True


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    try:
        with untraced():
            yield
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        if any(word in str(error).lower() for word in ("cuda", "nvidia", "meta", "no trace")):
            raise _OnGpu from error
        raise


def _is_ours(found: tuple[str, Any]) -> bool:
    return isinstance(found[1], torch.Tensor) and is_meta(found[1])


def _has_other_ranks() -> bool:
    return torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1


def _is_unchanged(epoch: Epoch, source: DataLoader[Any], found: Findings) -> bool:
    """Whether an earlier epoch's survey serves for this one too."""
    earlier = epoch.found
    if found.order is None:
        return not earlier.complete
    if found.length != earlier.length:
        return False
    if lengths_vary(epoch.shapes):
        return not earlier.complete or found.length > _SHORT_EPOCH or found.order == earlier.order
    # The script may have changed its transform, as progressive resizing does.
    return batches.describe(survey.fetch(source, found.order[0]), None).sizes == earlier.descriptions[0].sizes
