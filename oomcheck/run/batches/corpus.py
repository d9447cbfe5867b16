"""Learns the sizes of all the samples of a large corpus from its files' headers, with few of them decoded.

`keys.py` gives each sample a key. Some samples are really loaded, the extremes of every key among them. Each axis of
a sample must then rise with one column of the key, from which it is read off for all the others.
"""

import contextlib
import itertools
import math
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from oomcheck.forks import OF_HEADERS
from oomcheck.guard.bulk import reading_in_bulk
from oomcheck.integrations.media import Decoding
from oomcheck.processes import cores
from oomcheck.run.batches import contents, reading
from oomcheck.run.batches.keys import Look, Seen, file_of, see
from oomcheck.run.batches.shelf import Shelf, name_for

_TRIED, _SPREAD, _LARGEST = 48, 24, 4
"""The samples that choose how to peek, and for each column of the key those that show what follows it."""
_EVERY = _TRIED // 4
_CHUNK = 512
_FEWEST_READERS = 8
"""A header that is not in the system's cache is mostly waited for. On two cores, eight read twice as many as two."""
_MOST_OF_ONE_SIZE = 200_000
"""Pictures that are cut to one size are opened only to find a broken file, which takes too long past this."""
_MOST_WITHOUT_A_FILE = 4096
"""Samples that open no file are loaded one by one. With more, that is no quicker than reading every batch."""
_ROUNDING = 0.98
"""An axis may fall to this share of an earlier one and still count as rising, since a resize rounds."""
_FEWEST_UNCUT = 4
"""So many different sizes must equal a column before that is taken for the most that an augmentation leaves."""
_CHEAPEST_FIRST = (
    Look(Decoding.NONE),
    Look(Decoding.NONE, variables=None),
    Look(Decoding.UNTIL_RESIZED, variables=None),
    Look(Decoding.STAND_IN),
)


class Estimates(NamedTuple):
    indices: np.ndarray
    """The samples' indices, in order. The arrays below have a row for each."""
    sizes: np.ndarray
    """As `contents.sample_sizes` would give them."""
    keys: np.ndarray
    """The columns of the key that vary, if any size does, and otherwise those that a value follows."""
    is_unreadable: np.ndarray
    measured: int
    """How many samples were reached in time. The rest are taken to be of the usual size."""
    is_whole: bool
    """False if only the largest field follows the key, so that the estimates can only say where to look first."""


class _Peeking(reading.InPlaceOf):
    """Runs in the loader's workers, on a list of indices at a time."""

    def __init__(self, dataset: Any, look: Look) -> None:
        super().__init__(dataset)
        self._look = look

    def __getitem__(self, indices: list[int]) -> list[Seen | None]:
        with reading_in_bulk():
            return [see(self._dataset, index, self._look) for index in indices]


class Corpus:
    def __init__(
        self, loader: DataLoader[Any], workers: int, shelf: Shelf, deadline: float, progress: reading.Progress
    ) -> None:
        self._loader, self.workers, self._shelf = loader, workers, shelf
        self._deadline, self._progress = deadline, progress
        self._draws = False
        """Whether a sample's sizes differ with the seed."""

    def estimate(self, indices: np.ndarray) -> Estimates | None:
        """Estimates the sizes of these samples. None if their sizes do not follow their headers."""
        tried = indices[np.linspace(0, len(indices) - 1, _TRIED).astype(int)]
        if not any(self._seen(tried[:2], Look(Decoding.NONE))):
            return None
        if self.workers or file_of(self._loader, int(tried[0])):  # then no two workers share an open file
            self.workers = cores()
        real = self._seen(tried, Look(Decoding.WHOLE))
        if len(indices) > _MOST_OF_ONE_SIZE and (sizes := _forced_sizes(real)):
            table, is_unreadable = np.tile(np.array(sizes, np.float32), (len(indices), 1)), np.zeros(len(indices), bool)
            return Estimates(indices, table, table[:, :0], is_unreadable, len(indices), is_whole=True)
        reseeded = self._seen(tried[::_EVERY], Look(Decoding.WHOLE, seed=1))
        self._draws = _without_values(reseeded) != _without_values(real[::_EVERY])
        files = [file_of(self._loader, index) for index in tried[::_EVERY].tolist()]
        identity = zlib.crc32(indices.tobytes()), _without_values(real), files
        for look, keys, is_whole in self._promising(tried, real):
            read = self._read_keys(name_for(OF_HEADERS, identity, look), indices, look, keys.shape[1])
            if found := self._estimate_all(indices, read, keys, is_whole=is_whole):
                return found
        return None

    def _promising(self, tried: np.ndarray, real: list[Seen | None]) -> Iterator[tuple[Look, np.ndarray, bool]]:
        """The looks whose keys explain the tried samples, with those keys, and whether they explain every field."""
        for look in _CHEAPEST_FIRST:
            seen = self._seen(tried, look)
            if look.variables is None and not (look := look._replace(variables=self._telling(seen, real))).variables:
                continue
            if self._sizes_by_key(keys := _table(seen, look), real, keys, is_whole=True) is not None:
                yield look, keys, True
        keys = _table(self._seen(tried, look := Look(Decoding.NONE)), look)
        if self._sizes_by_key(keys, real, keys, is_whole=False) is not None:
            yield look, keys, False

    def _read_keys(self, name: str, indices: np.ndarray, look: Look, width: int) -> np.ndarray:
        """The keys of the samples in order, as far as the time allows, going on from where an earlier check stopped."""
        if (known := self._shelf.find(name)) is not None:
            return np.asarray(known)
        earlier = self._shelf.find_earlier(name)
        parts = [np.zeros((0, width), np.float32) if earlier is None else earlier]
        done = len(parts[0])
        readers = min(max(self.workers, _FEWEST_READERS), math.ceil(len(indices) / _CHUNK)) if self.workers else 0
        with self._peeking(indices[done:], look, _CHUNK, readers) as chunks:
            for chunk in chunks:
                parts.append(_table(chunk, look, width))
                self._progress(done := done + len(chunk), len(indices))
                if time.monotonic() > self._deadline:
                    break
        self._shelf.keep(name, keys := np.concatenate(parts))
        return keys

    def _estimate_all(
        self, indices: np.ndarray, read: np.ndarray, tried: np.ndarray, *, is_whole: bool
    ) -> Estimates | None:
        """Loads the samples with the most telling keys, and estimates all sizes from them, or gives None."""
        keys, measured = np.tile(np.nanmedian(tried, 0), (len(indices), 1)), len(read)
        keys[:measured] = read
        is_unreadable = np.isnan(keys[:, 0])
        keys[is_unreadable] = np.nanmedian(tried, 0)
        varying = keys[:, np.ptp(keys, 0) > 0]
        rows = np.unique([0, *(row for column in varying[:measured].T for row in _telling_rows(column))])
        real = self._seen(indices[rows], Look(Decoding.WHOLE))
        sizes = self._sizes_by_key(keys[rows], real, keys, is_whole=is_whole)
        if sizes is None:
            return None
        if is_whole:
            for row, own in self._without_a_file(indices, np.flatnonzero(is_unreadable)):
                if len(own) == sizes.shape[1]:
                    sizes[row], is_unreadable[row] = own, False
        if is_whole and not np.ptp(sizes, 0).any():  # the extremes of each key were loaded, and no size follows one
            varying = varying[:, self._followed_by_values(varying[rows], real)]
        return Estimates(indices, sizes, varying, is_unreadable, measured, is_whole)

    def _followed_by_values(self, keys: np.ndarray, real: Sequence[Seen | None]) -> list[bool]:
        """For each column of the keys, whether a value of the samples rises with it, as a padded one's length does."""
        usable = [row for row, each in enumerate(real) if each]
        values = list(_varying_values([each for each in real if each]))
        columns = (keys[usable, column, None] for column in range(keys.shape[1]))
        return [any(self._follow(column, each, column) is not None for each in values) for column in columns]

    def _without_a_file(self, indices: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The sizes of the samples in these rows that can be loaded all the same, as those in a dataset's cache can."""
        if not 0 < len(rows) <= _MOST_WITHOUT_A_FILE:
            return
        order = indices[rows, None].tolist()
        with reading.seeded(), reading.reading(self._loader, order, self.workers, collate=len) as reader:
            for row in rows.tolist():
                try:
                    _, (sizes,) = next(reader)
                except Exception:  # its batch is really read later, and then raises where the script can see it
                    continue
                yield row, sizes

    def _telling(self, seen: Sequence[Seen | None], real: Sequence[Seen | None]) -> tuple[str, ...]:
        """The dataset's variables with whose size some axis rises that no header explains. Equal ones count once."""
        pairs = [(looked, loaded) for looked, loaded in zip(seen, real, strict=True) if looked and loaded]
        headers = np.array([looked.header for looked, _ in pairs])
        axes = map(np.array, zip(*(itertools.chain(*loaded.shapes) for _, loaded in pairs), strict=False))
        open_axes = [axis for axis in axes if self._follow(headers, axis, headers) is None]
        found: dict[bytes, str] = {}
        for name in dict.fromkeys(name for looked, _ in pairs for name in looked.variables):
            column = np.array([[looked.variables.get(name, 0)] for looked, _ in pairs])
            if any(self._follow(column, axis, column) is not None for axis in open_axes):
                found.setdefault(column.tobytes(), name)
        return tuple(found.values())

    def _sizes_by_key(
        self, keys: np.ndarray, real: Sequence[Seen | None], wanted: np.ndarray, *, is_whole: bool
    ) -> np.ndarray | None:
        """The sizes at the `wanted` keys, if each axis of the samples that were loaded rises with some column."""
        usable = [row for row, each in enumerate(real) if each and not np.isnan(keys[row, 0])]
        shapes = [each.shapes for row in usable if (each := real[row])]
        shapes = shapes if is_whole else [[max(each, key=math.prod, default=())] for each in shapes]
        if len(usable) < len(real) / 2 or len({tuple(map(len, each)) for each in shapes}) != 1:
            return None
        columns: list[np.ndarray] = []
        for field in zip(*shapes, strict=True):
            axes = [self._follow(keys[usable], axis, wanted) for axis in np.array(field).T]
            if any(axis is None for axis in axes):
                return None
            columns += contents.with_product(axes)
        return np.stack(columns, 1) if columns else None

    def _follow(self, keys: np.ndarray, axis: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
        """One axis at the `wanted` keys, read off a column of the keys that explains it. None if no column does."""
        for column in range(keys.shape[1]):
            ranked = np.lexsort((-axis, keys[:, column]))
            highest = np.maximum.accumulate(axis[ranked])
            if (axis[ranked] >= _ROUNDING * highest).all():
                return np.interp(wanted[:, column], keys[ranked, column], highest).astype(np.float32)
        if self._draws:  # a random crop drops boxes, and adds none
            for column in range(keys.shape[1]):
                if (axis <= keys[:, column]).all() and len(set(axis[axis == keys[:, column]])) >= _FEWEST_UNCUT:
                    return wanted[:, column].astype(np.float32)
        return None

    def _seen(self, indices: np.ndarray, look: Look) -> list[Seen | None]:
        with self._peeking(indices, look, math.ceil(len(indices) / max(self.workers, 1)), self.workers) as chunks:
            return [seen for chunk in chunks for seen in chunk]

    @contextlib.contextmanager
    def _peeking(
        self, indices: np.ndarray, look: Look, size: int, workers: int
    ) -> Iterator[Iterator[list[Seen | None]]]:
        chunks = (indices[start : start + size].tolist() for start in range(0, len(indices), size))
        dataset, options = _Peeking(self._loader.dataset, look), reading.worker_options(self._loader, workers)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than there are cores
            twin = DataLoader(dataset, sampler=chunks, batch_size=None, collate_fn=list, **options)
            with reading.seeded(), reading.iterating(twin) as iterator:
                yield iterator


def _without_values(seen: Sequence[Seen | None]) -> list[Seen | None]:
    return [each and each._replace(values=()) for each in seen]


def _varying_values(seen: Sequence[Seen]) -> Iterator[np.ndarray]:
    """Each measure of the samples' values in which they differ by more than a rounding."""
    columns = map(np.array, zip(*(each.values for each in seen), strict=False))
    return (each for each in columns if each.min() < _ROUNDING * each.max())


def _forced_sizes(real: Sequence[Seen | None]) -> list[int]:
    """The sizes that all samples share, if some picture was wider and taller, so that none is merely padded."""
    seen = [each for each in real if each]
    if len(seen) < len(real) or any(each.shapes != seen[0].shapes for each in seen):
        return []
    longest = max(itertools.chain(*seen[0].shapes), default=math.inf)
    is_cut = any(min(each.header[1:3]) > longest for each in seen)
    return [size for shape in seen[0].shapes for size in contents.with_product(shape)] if is_cut else []


def _table(seen: Sequence[Seen | None], look: Look, width: int | None = None) -> np.ndarray:
    """The samples' keys as rows. A sample with no key, or with one of another length, gets a row of NaN."""
    keys = [each and [*each.header, *(each.variables.get(name, 0) for name in look.variables or ())] for each in seen]
    width = width or next((len(key) for key in keys if key), 1)
    return np.array([key if key and len(key) == width else [np.nan] * width for key in keys], np.float32)


def _telling_rows(column: np.ndarray) -> np.ndarray:
    """The rows to load: the largest, and a spread both by rank and by value, since a long tail holds few samples."""
    ranked = np.argsort(column, kind="stable")
    by_value = np.searchsorted(column[ranked], np.linspace(column.min(), column.max(), _SPREAD)[:-1])
    return ranked[np.r_[by_value, np.linspace(0, len(ranked) - 1, _SPREAD).astype(int), -_LARGEST:0]]
