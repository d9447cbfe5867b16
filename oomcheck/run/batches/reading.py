"""Reads chosen batches of a script's loader on the CPU, as its own workers would."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from oomcheck.run.batches import contents
from oomcheck.tracing.patches import random_draws

Progress = Callable[[int, int | None], None]
_seeds = itertools.count()
"""Workers draw anew in each epoch."""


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
    twin = DataLoader(
        loader.dataset, collate_fn=measuring, **options, **worker_options(loader, workers, draws_anew=draws_anew)
    )
    with iterating(twin) as iterator:
        yield iterator


def worker_options(loader: DataLoader[Any], workers: int, *, draws_anew: bool = False) -> dict[str, Any]:
    return {
        "num_workers": workers,
        "prefetch_factor": 1 if workers else None,
        "worker_init_fn": loader.worker_init_fn,
        "multiprocessing_context": "fork" if workers else None,  # a spawned worker would run the script again
        "generator": torch.Generator().manual_seed(next(_seeds) if draws_anew else 0),
    }


@contextlib.contextmanager
def iterating(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    iterator: Any = loader._get_iterator()
    try:
        yield iterator
    finally:
        if loader.num_workers:
            iterator._shutdown_workers()


def workers_for(loader: DataLoader[Any], wanted: int) -> int:
    return min(loader.num_workers, max(wanted, int(loader.worker_init_fn is not None)))


def fetch(loader: DataLoader[Any], indices: Any) -> Any:
    with reading(loader, [indices], workers_for(loader, 0), draws_anew=False) as reader:
        return next(reader)[0]


def random_state(loader: DataLoader[Any] | None) -> object:
    generators = [torch.default_generator, *([loader.generator] if loader is not None and loader.generator else [])]
    numpy: Any = np.random.get_state()
    return [each.get_state().numpy().tobytes() for each in generators], random.getstate(), numpy[1].tobytes(), numpy[2]


def length_of(loader: DataLoader[Any]) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError, ValueError):
        return math.inf


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Afterwards the script's own random numbers go on as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random_draws.seed()
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Probe(NamedTuple):
    """One batch under a fixed seed."""

    sizes: tuple[int, ...]
    draws: bool
    """Whether making it may have taken random numbers. A worker's cannot be seen from here."""


def probe(loader: DataLoader[Any], indices: Any) -> Probe:
    with seeded():
        before = random_state(loader)
        sizes = contents.describe(fetch(loader, indices), None).sizes
        return Probe(sizes, random_state(loader) != before or workers_for(loader, 0) > 0)
