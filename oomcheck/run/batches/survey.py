"""Reads a loader on the CPU for the shape of every batch of an epoch."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from oomcheck.run.batches import contents
from oomcheck.run.batches.contents import Description

MOST_BATCHES = 1_000_000
_FEWEST_BATCHES = 8
_WHOLE_BYTES, _KEPT_BYTES = 256 * 2**20, 512 * 2**20

Progress = Callable[[int, int | None], None]


@dataclass
class Findings:
    length: float
    """The batches of an epoch. Infinite if the loader does not say, and did not end."""
    order: list[Any] | None
    """The indices of each batch, for a dataset that has them."""
    descriptions: dict[int, Description] = field(default_factory=dict)
    """By place in the epoch."""
    kept: dict[int, Any] = field(default_factory=dict)
    """The batches themselves while there is room, and then with ones in place of their large floats."""
    worst: list[tuple[Description, Any]] = field(default_factory=list)
    """The heaviest batches that another order could make."""
    shuffled: bool = False
    complete: bool = False


class _Measuring:
    """A collator that also says how large each sample was. It runs in the loader's own workers."""

    def __init__(self, collate: Callable[[Any], Any], batched: bool) -> None:
        self._collate, self._batched = collate, batched

    def __call__(self, samples: Any) -> tuple[Any, list[tuple[int, ...]]]:
        sizes = [contents.sample_sizes(each) for each in samples] if self._batched and isinstance(samples, list) else []
        return self._collate(samples), sizes


@contextlib.contextmanager
def reading(loader: DataLoader[Any], order: Sequence[Any] | None, workers: int) -> Iterator[Iterator[Any]]:
    """The loader's batches with these indices, each with the sizes of its samples. Its workers end afterwards."""
    batched = loader.batch_sampler is not None
    options: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if order is not None:
        options = {"batch_sampler": order} if batched else {"sampler": order, "batch_size": None}
    twin = DataLoader(
        loader.dataset,
        collate_fn=_Measuring(loader.collate_fn, batched),
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context="fork" if workers else None,  # a spawned worker would run the script again
        generator=torch.Generator().manual_seed(0),
        **options,
    )
    iterator: Any = twin._get_iterator()
    try:
        yield iterator
    finally:
        if workers:
            iterator._shutdown_workers()


def _workers(loader: DataLoader[Any], wanted: int) -> int:
    return min(loader.num_workers, max(wanted, int(loader.worker_init_fn is not None)))


def fetch(loader: DataLoader[Any], indices: Any) -> Any:
    with reading(loader, [indices], _workers(loader, 0)) as reader:
        return next(reader)[0]


def _random_state(loader: DataLoader[Any]) -> object:
    generators = [torch.default_generator, *([loader.generator] if loader.generator else [])]
    numpy: Any = np.random.get_state()
    return [each.get_state().numpy().tobytes() for each in generators], random.getstate(), numpy[1].tobytes(), numpy[2]


def _shuffles(sampler: Any, depth: int = 0) -> bool:
    """For a sampler with a generator of its own, whose draws cannot be seen."""
    if getattr(sampler, "shuffle", None) is True or hasattr(sampler, "generator"):
        return True
    inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    return depth < 4 and any(_shuffles(each, depth + 1) for each in inner if each is not None)


def length_of(loader: DataLoader[Any]) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError, ValueError):
        return math.inf


def probe(loader: DataLoader[Any], indices: Any) -> tuple[int, ...]:
    """The sizes of one batch under a fixed seed. The script's own random numbers go on as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            return contents.describe(fetch(loader, indices), None).sizes
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def list_order(loader: DataLoader[Any]) -> Findings:
    """Draws the epoch's order, with the same random numbers as a real iteration."""
    before, sampler = _random_state(loader), loader._index_sampler
    order = list(itertools.islice(sampler, MOST_BATCHES))
    shuffled = _shuffles(sampler) or _random_state(loader) != before
    return Findings(len(order) if len(order) < MOST_BATCHES else length_of(loader), order, shuffled=shuffled)


def _spread(count: int) -> list[int]:
    """Every place in an epoch: the ends first, and then ever closer together."""
    places, step = dict.fromkeys([0, count - 1]), 1 << count.bit_length()
    while step := step // 2:
        places.update(dict.fromkeys(range(0, count, step)))
    return list(places) if count else []


class Surveyor:
    def __init__(
        self, loader: DataLoader[Any], found: Findings, seconds: float, progress: Progress, *, workers: int, most: int
    ) -> None:
        self._loader, self._found, self._progress = loader, found, progress
        self._workers = _workers(loader, workers) if workers else 0
        self._started = time.monotonic()
        self._seconds, self._most = seconds, most
        self._samples: dict[Any, tuple[int, ...]] = {}
        self._lists: dict[Any, Any] = {}
        """The indices that are lists, by the tuples that stand for them in `_samples`."""
        self._kinds: set[object] = set()
        self._kept_bytes = 0

    def run(self, *, other_ranks: bool) -> None:
        found, order = self._found, self._found.order
        assert order is not None
        places = _spread(len(order))
        with reading(self._loader, [order[place] for place in places], self._workers) as reader:
            for place, (batch, sizes) in zip(places, reader, strict=False):
                self._note(place, batch, sizes)
                if self._is_enough():
                    break
        if len(found.descriptions) == len(order):
            found.complete = len(order) == found.length
            if len(self._kinds) > 1 and (found.shuffled or other_ranks):
                self._find_worst(order, other_ranks or self._loader.drop_last)

    def _is_enough(self) -> bool:
        count = len(self._found.descriptions)
        return count >= self._most or (count >= _FEWEST_BATCHES and time.monotonic() - self._started > self._seconds)

    def _note(self, place: int, batch: Any, sizes: list[tuple[int, ...]]) -> None:
        found = self._found
        found.descriptions[place] = described = contents.describe(batch, len(sizes) or None)
        if len(self._kinds) < 2:
            self._kinds.update(sizes or [described.sizes])
        if found.order is not None and sizes:
            indices = found.order[place]
            self._samples.update(zip(_hashable(indices), sizes, strict=False))
            self._lists.update((tuple(each), each) for each in indices if isinstance(each, list))
        if self._kept_bytes < _KEPT_BYTES:
            kept = batch if self._kept_bytes < _WHOLE_BYTES else contents.without_large_floats(batch)
            # A batch from a worker lives in shared memory, and each of its tensors holds a file open.
            found.kept[place] = contents.in_own_memory(kept) if self._workers else kept
            self._kept_bytes += contents.bytes_of(kept)
        self._progress(len(found.descriptions), None if math.isinf(found.length) else int(found.length))

    def _find_worst(self, order: list[Any], unseen_too: bool) -> None:
        """Collates the largest samples: with the largest in each field, and once more with padding."""
        size = len(order[0]) if self._samples else 0
        if not size or any(len(indices) != size for indices in order[:-1]):
            return  # a sampler that fills a budget makes no heavier batch in another order
        if unseen_too and all(isinstance(index, int | np.integer) for index in order[0]):
            self._measure_unseen(size)
        fields = max(map(len, self._samples.values()))
        indices = [index for index, sizes in self._samples.items() if len(sizes) == fields]
        table = np.array([self._samples[index] for index in indices])
        ranked = np.argsort(-table.sum(1), kind="stable").tolist()
        worst = list(dict.fromkeys([*table.argmax(0)[np.ptp(table, 0) > 0].tolist(), *ranked[:size]]))[:size]
        for rows in (worst, [*worst[:-1], ranked[-1]]) if size > 1 else (worst,):
            batch = fetch(self._loader, [self._lists.get(indices[row], indices[row]) for row in rows])
            described = contents.describe(batch, len(rows))
            if not any(
                (described.sizes, described.is_padded) == (each.sizes, each.is_padded) for each, _ in self._found.worst
            ):
                self._found.worst.append((described, batch))

    def _measure_unseen(self, size: int) -> None:
        """The samples that went to other ranks, or that `drop_last` left out, may come to this rank next time."""
        dataset: Any = self._loader.dataset
        unseen = [
            index for index in range(len(dataset) if hasattr(dataset, "__len__") else 0) if index not in self._samples
        ]
        groups = [unseen[start : start + size] for start in range(0, len(unseen), size)]
        with reading(self._loader, groups, self._workers) as reader:
            for done, (indices, (_, sizes)) in enumerate(zip(groups, reader, strict=False)):
                self._samples.update(zip(indices, sizes, strict=False))
                self._progress(done, len(groups))
                if time.monotonic() - self._started > self._seconds:
                    self._found.complete = False
                    return


def _hashable(indices: Any) -> list[Any]:
    return (
        indices.tolist()
        if isinstance(indices, torch.Tensor | np.ndarray)
        else [tuple(each) if isinstance(each, list) else each for each in indices]
    )
