"""What is known of one epoch of a loader, starting with the order of its samples."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from oomcheck.run.batches.contents import Description
from oomcheck.run.batches.reading import Probe, length_of, random_state

MOST_BATCHES = 1_000_000
_MOST_SAMPLES = 2**20
"""An order that goes on for so many, and for twice its dataset, may have no end."""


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
    repeats: bool = False
    """Whether the order goes through the dataset again and again, so that only its start is listed."""
    complete: bool = False
    stands_for: np.ndarray | None = None
    """Where the headers have told the sizes: for each place, the one that was loaded and is most like it."""
    unreadable: set[int] = field(default_factory=set)
    """The places whose batches raise."""
    reached: str = ""
    """How much of it was read, in words."""
    indices: Sequence[Any] = ()
    sizes: np.ndarray | None = None
    """For each of those samples, what `contents.sample_sizes` gives."""
    loaded_as: dict[int, Any] = field(default_factory=dict)
    """For each place that was read, the indices that it was read with."""
    telling: tuple[Any, Probe] | None = None
    """The indices of a batch in which a change to the dataset would show, and what it was under a fixed seed."""

    @functools.cached_property
    def largest_batch(self) -> int:
        """The most samples that the order puts into one."""
        return max(map(_size, self.order or ()), default=1)

    @property
    def is_listed(self) -> bool:
        """Whether the order stands for all of the epoch."""
        return self.repeats or len(self.order or ()) == self.length

    @property
    def heaviest(self) -> Any:
        """The indices of the batch with the most elements, of those that were read."""
        return self.loaded_as[max(self.descriptions, key=lambda place: self.descriptions[place].elements)]


def _shuffles(sampler: Any, depth: int = 0) -> bool:
    """For a sampler with a generator of its own, whose draws cannot be seen."""
    if getattr(sampler, "shuffle", None) is True or hasattr(sampler, "generator"):
        return True
    inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    return depth < 4 and any(_shuffles(each, depth + 1) for each in inner if each is not None)


def list_order(loader: DataLoader[Any]) -> Findings:
    """Draws the epoch's order, with the same random numbers as a real iteration."""
    before, sampler = random_state(loader), loader._index_sampler
    length, samples = length_of(sampler), length_of(loader.dataset)
    batches = itertools.islice(sampler, MOST_BATCHES)
    order = list(batches) if length < MOST_BATCHES else _first(batches, max(2 * samples, _MOST_SAMPLES))
    rest = list(itertools.islice(batches, 1))
    start = _first(order, samples)
    repeats = bool(rest) and _stands_for_all(start, order, samples, is_batched=loader.batch_sampler is not None)
    order = start if repeats else [*order, *rest, *batches]
    shuffled = _shuffles(sampler) or random_state(loader) != before
    is_cut = repeats or len(order) == MOST_BATCHES
    return Findings(length if is_cut else len(order), order, shuffled=shuffled, repeats=repeats)


def _stands_for_all(start: list[Any], order: list[Any], samples: float, *, is_batched: bool) -> bool:
    """Whether no later batch is larger, and the start names every sample or could be given the rest in even batches."""
    indices = list(itertools.chain.from_iterable(start)) if is_batched else start
    if not all(isinstance(each, int | np.integer) for each in indices):
        return False
    is_even = is_batched and len(set(map(_size, start[:-1]))) <= 1
    return max(map(_size, start)) == max(map(_size, order)) and (is_even or len(set(indices)) >= samples)


def _size(indices: Any) -> int:
    return len(indices) if isinstance(indices, list | tuple) else 1


def _first(batches: Iterable[Any], samples: float) -> list[Any]:
    """The fewest that hold so many samples."""
    found = []
    for indices in batches:
        found.append(indices)
        if (samples := samples - _size(indices)) <= 0:
            break
    return found


def hashable(indices: Any) -> list[Any]:
    return (
        indices.tolist()
        if isinstance(indices, torch.Tensor | np.ndarray)
        else [tuple(each) if isinstance(each, list) else each for each in indices]
    )
