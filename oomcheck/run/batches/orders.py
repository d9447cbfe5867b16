"""Lists the order in which a loader takes its samples. Of one that goes on for very long, only the start is listed."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

from oomcheck.guesses import Guess, doubt
from oomcheck.run.batches.findings import MOST_BATCHES, Findings, are_even, size_of
from oomcheck.run.batches.reading import length_of, random_state
from oomcheck.tracing.instrument import never_returns

_MOST_SAMPLES = 2**20
"""An order that goes on for so many samples, and for twice its dataset, may have no end."""
_BATCHES_TO_TELL = 16
AT_LARGEST_BATCH = "Check the job once more with the sampler starting at its largest batch."


class Tail(NamedTuple):
    """The batches after those that were listed. The run is fed the listed ones in their place."""

    listed: int
    largest: int
    """The most samples in a listed batch."""
    length: float
    batches: Iterator[Any]

    def doubt_after(self, taken: int, line: str, seconds: float) -> Guess | None:
        """Draws as many batches as the run has taken, to see that the listed ones stood for them."""
        wanted = max(int(min(taken, self.length, MOST_BATCHES)) - self.listed, 0)
        deadline, sizes = time.monotonic() + seconds, list[int]()
        for indices in itertools.islice(self.batches, wanted):
            sizes.append(size_of(indices))
            if time.monotonic() > deadline:
                what = f"The sampler of the loader at {line} could not be followed to the end of the run in time."
                return doubt(what, "Raise `survey_timeout`.", line=line, key="survey_timeout")
        if max(sizes, default=0) > self.largest:
            what = f"The sampler of the loader at {line} makes larger batches late in the run, which were not traced."
            return doubt(what, AT_LARGEST_BATCH, line=line)
        if len(sizes) < wanted:
            what = f"The sampler of the loader at {line} has no length, and ends after {self.listed + len(sizes):,} "
            return doubt(what + "batches, so what follows that was not traced.", "Give it a `__len__`.", line=line)
        return None


def list_order(loader: DataLoader[Any]) -> tuple[Findings, Tail | None]:
    """Draws the epoch's order, with the same random numbers as a real iteration. A tail needs a check after the run."""
    before, sampler = random_state(loader), loader._index_sampler
    length, samples = length_of(sampler), length_of(loader.dataset)
    batches: Iterator[Any] = itertools.islice(sampler, MOST_BATCHES)
    tail, repeats = None, False
    order = list(itertools.islice(batches, int(length) + 1)) if length < MOST_BATCHES else []
    if is_longer := len(order) > length:  # one that never ends may give the length of an epoch
        length, batches = math.inf, itertools.chain(order, batches)
    is_foreseen = _is_foreseen(sampler) and not is_longer
    if length >= MOST_BATCHES:
        order = _first(batches, samples if is_foreseen else max(2 * samples, _MOST_SAMPLES))
    if rest := list(itertools.islice(batches, 1)):
        start = _first(order, samples)
        repeats = _stands_for_all(start, order, samples, is_batched=loader.batch_sampler is not None)
        later = itertools.chain(order[len(start) :], rest, batches)
        if repeats and not is_foreseen:
            tail = Tail(len(start), max(map(size_of, start)), length, later)
        order = start if repeats else [*start, *later]
    shuffled = _shuffles(sampler, is_in_order=_is_in_order(order)) or random_state(loader) != before
    is_cut = repeats or len(order) == MOST_BATCHES
    return Findings(length if is_cut else len(order), order, shuffled=shuffled, repeats=repeats), tail


def _is_foreseen(sampler: Any) -> bool:
    """Whether its batches are PyTorch's own, of one size, and it has a length or is a generator that cannot return."""
    if type(sampler) is not BatchSampler:
        return False
    return never_returns(getattr(sampler.sampler, "__iter__", None)) or length_of(sampler.sampler) < math.inf


def _is_in_order(order: list[Any]) -> bool:
    """Whether the first indices rise, or are no numbers."""
    first = [each[0] if isinstance(each, list) and each else each for each in order[:_BATCHES_TO_TELL]]
    return not all(type(each) is int for each in first) or first == sorted(first)


def _shuffles(sampler: Any, depth: int = 0, *, is_in_order: bool) -> bool:
    """Whether a sampler, or one inside it, seems to shuffle with a generator of its own, whose draws cannot be seen.

    `set_epoch` is there to seed such a generator.
    """
    is_seeded = hasattr(sampler, "set_epoch") and not is_in_order
    if getattr(sampler, "shuffle", is_seeded) is True or hasattr(sampler, "generator"):
        return True
    inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    return depth < 4 and any(_shuffles(each, depth + 1, is_in_order=is_in_order) for each in inner if each is not None)


def _stands_for_all(start: list[Any], order: list[Any], samples: float, *, is_batched: bool) -> bool:
    """Whether no later batch is larger, and the start names every sample or could be given the rest in even batches."""
    indices = list(itertools.chain.from_iterable(start)) if is_batched else start
    if not all(isinstance(each, int | np.integer) for each in indices):
        return False
    is_covered = (is_batched and are_even(start)) or len(set(indices)) >= samples
    return is_covered and max(map(size_of, start)) == max(map(size_of, order))


def _first(batches: Iterable[Any], samples: float) -> list[Any]:
    """The fewest first batches that hold so many samples."""
    found = []
    for indices in batches:
        found.append(indices)
        if (samples := samples - size_of(indices)) <= 0:
            break
    return found
