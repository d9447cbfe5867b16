"""Reads chosen batches of a script's loader on the CPU, as its own workers would."""

import contextlib
import enum
import fcntl
import functools
import math
import operator
import os
import random
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from oomcheck.run.batches import contents
from oomcheck.run.batches.records import LARGE_RECORD
from oomcheck.tracing.patches import random_draws

Progress = Callable[[int, int | None], None]
OPEN_FILES = "/proc/self/fd"
_MOST_BYTES_COPIED = 2**19


class RepeatedIndices(list[int]):
    """The indices of a batch in which each sample is loaded once, however often it comes."""


class InPlaceOf(Dataset[Any]):
    """Takes a dataset's place in a loader. A `worker_init_fn` may look at its attributes."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)


class _Repeating(InPlaceOf):
    def __getitems__(self, indices: list[int]) -> Any:
        fetch = _MapDatasetFetcher(self._dataset, True, lambda samples: samples, False).fetch
        distinct = list(dict.fromkeys(indices))
        if not isinstance(indices, RepeatedIndices) or not isinstance(samples := fetch(distinct), list):
            return fetch(list(indices))
        loaded = dict(zip(distinct, samples, strict=True))
        return [contents.fresh_copy(loaded[index]) for index in indices]


class _Measuring:
    """A collator that also says how large each sample was. It runs in the loader's own workers."""

    def __init__(self, collate: Callable[[Any], Any], batched: bool) -> None:
        self._collate, self._batched = collate, batched

    def __call__(self, samples: Any) -> tuple[Any, list[tuple[int, ...]]]:
        sizes = [contents.sample_sizes(each) for each in samples] if self._batched and isinstance(samples, list) else []
        return self._collate(samples), sizes


@contextlib.contextmanager
def reading(
    loader: DataLoader[Any], order: Sequence[Any] | None, workers: int, *, collate: Any = None, draws_anew: bool = True
) -> Iterator[Iterator[Any]]:
    """The loader's batches with these indices, each with the sizes of its samples. Its workers end afterwards."""
    batched = loader.batch_sampler is not None
    options: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if order is not None:
        options = {"batch_sampler": order} if batched else {"sampler": order, "batch_size": None}
    measuring = _Measuring(collate or loader.collate_fn, batched)
    dataset = _Repeating(loader.dataset) if RepeatedIndices in map(type, order or ()) else loader.dataset
    options |= worker_options(loader, workers, draws_anew=draws_anew)
    twin = DataLoader(dataset, collate_fn=measuring, **options)
    with iterating(twin) as iterator:
        yield iterator


def worker_options(loader: DataLoader[Any], workers: int, *, draws_anew: bool = False) -> dict[str, Any]:
    # It follows the script's random numbers without taking any, so each epoch draws anew and each pass alike.
    seed = zlib.crc32(repr(random_state(loader)).encode()) if draws_anew and workers else 0
    return {
        "num_workers": workers,
        "prefetch_factor": 1 if workers else None,
        "worker_init_fn": functools.partial(_start_worker, loader),
        "multiprocessing_context": "fork" if workers else None,  # a spawned worker would run the script again
        "generator": torch.Generator().manual_seed(seed),
    }


def _start_worker(loader: DataLoader[Any], number: int) -> None:
    ForkingPickler.register(Tensor, _reduce_for_sending)
    if not loader.num_workers:
        _reopen_files()
    elif loader.worker_init_fn:
        loader.worker_init_fn(number)


def _reduce_for_sending(tensor: Tensor) -> Any:
    """Pickles a small tensor by value.

    Shared memory takes a connection for each tensor, which costs more than the copy.
    """
    is_small = tensor.layout == torch.strided and tensor.nbytes <= _MOST_BYTES_COPIED
    return (is_small and contents.reduce_by_value(tensor)) or reduce_tensor(tensor)


def _reopen_files() -> None:
    """Reopens each file that is open for reading.

    A dataset that was not written for workers may hold one open, whose position the forks would share.
    """
    for number in map(int, os.listdir(OPEN_FILES) if os.path.isdir(OPEN_FILES) else ()):
        with contextlib.suppress(OSError):  # that of the listing is closed by now
            is_read = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read and stat.S_ISREG(os.fstat(number).st_mode):
                own = os.open(os.readlink(f"{OPEN_FILES}/{number}"), os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number)
                os.close(own)


@contextlib.contextmanager
def iterating(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    iterator: Any = loader._get_iterator()
    try:
        yield iterator
    finally:
        if loader.num_workers:
            iterator._shutdown_workers()


def workers_for(loader: DataLoader[Any], wanted: int) -> int:
    """How many of the loader's workers to use: at most `wanted`, but one if it has a `worker_init_fn`."""
    return min(loader.num_workers, max(wanted, int(loader.worker_init_fn is not None)))


def fetch(loader: DataLoader[Any], indices: Any) -> Any:
    with reading(loader, [indices], workers_for(loader, 0), draws_anew=False) as reader:
        return next(reader)[0]


def random_state(loader: DataLoader[Any] | None) -> object:
    generators = [torch.default_generator, *([loader.generator] if loader is not None and loader.generator else [])]
    numpy: Any = np.random.get_state()
    return [each.get_state().numpy().tobytes() for each in generators], random.getstate(), numpy[1].tobytes(), numpy[2]


def length_of(items: Any) -> float:
    """The length, or infinity for what has none."""
    try:
        return len(items)
    except (TypeError, NotImplementedError, OverflowError, ValueError):
        return math.inf


class RandomNumbers:
    """Where the script's random numbers stand."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Seeds the random numbers for a while. Afterwards the script's own go on as they were."""
    before = RandomNumbers()
    try:
        random_draws.seed()
        yield
    finally:
        before.restore()


class Probe(NamedTuple):
    """One batch under a fixed seed."""

    sizes: tuple[int, ...]
    draws: bool
    """Whether making it may have taken random numbers. A worker's cannot be seen from here."""
    values: tuple[float, ...]


def probe(loader: DataLoader[Any], indices: Any) -> Probe:
    with seeded():
        before = random_state(loader)
        described = contents.describe(fetch(loader, indices), None)
        return Probe(described.sizes, random_state(loader) != before or workers_for(loader, 0) > 0, described.values)


class DatasetChange(enum.Enum):
    """What the script has done to a dataset since its survey."""

    NONE = enum.auto()
    VALUES = enum.auto()
    """Batches of the same shape hold more, as when a limit on the length rises within a fixed padding."""
    SHAPES = enum.auto()


class Telling(NamedTuple):
    """A batch in which a change to the dataset would show, and what it was under a fixed seed."""

    indices: Any
    probe: Probe
    largest: tuple[int, ...] = ()
    """Each of its sizes at the most that any batch of the survey had."""
    fullest: tuple[float, ...] = ()
    """Each of its values at the most that any batch of the survey had."""

    @classmethod
    def of(cls, loader: DataLoader[Any], indices: Any) -> "Telling":
        return cls(indices, probe(loader, indices))

    def change_in(self, loader: DataLoader[Any]) -> DatasetChange:
        """Loads the batch again, and says how it has changed.

        A collator that seeds itself gives other sizes each time, which then only must not be new records.
        """
        now = probe(loader, self.indices)
        if now.sizes != self.probe.sizes:
            is_within = len(now.sizes) == len(self.largest) and all(map(operator.le, now.sizes, self.largest))
            return (
                DatasetChange.NONE
                if is_within and probe(loader, self.indices).sizes != now.sizes
                else DatasetChange.SHAPES
            )
        rows = zip(now.values, self.probe.values, self.fullest, strict=False)
        return (
            DatasetChange.VALUES
            if any(new > LARGE_RECORD * max(old, most) for new, old, most in rows)
            else DatasetChange.NONE
        )
