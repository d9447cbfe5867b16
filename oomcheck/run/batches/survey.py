"""Reads a loader on the CPU for the shape of every batch of an epoch."""

import contextlib
import functools
import itertools
import math
import operator
import os
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

from oomcheck.processes import cores
from oomcheck.run.batches import contents, worst
from oomcheck.run.batches.choosing import choose_batches, in_brief
from oomcheck.run.batches.corpus import Corpus, Estimates
from oomcheck.run.batches.findings import Findings, are_even, hashable
from oomcheck.run.batches.reading import (
    OPEN_FILES,
    Probe,
    RandomNumbers,
    RepeatedIndices,
    Telling,
    probe,
    reading,
    workers_for,
)
from oomcheck.run.batches.shelf import Shelf

_FEWEST_BATCHES = 8
_WHOLE_BYTES, _KEPT_BYTES = 32 * 2**20, 384 * 2**20
_UNSEEN_TO_TELL = 256
"""The samples that show whether those which an epoch leaves out have the one shape of those that it takes."""
_SMALL_CORPUS = 2048
"""With no more samples, reading all takes about as long as learning from the headers."""
_FEW_ELEMENTS = 2**26
"""With no more elements, reading a small corpus again in each pass is quick."""
_SMALL_BATCH = 2**18
"""A batch with no more elements holds tokens or a table's rows, and is quick to load."""
_SECONDS_ON_FEW_CORES = 3
"""A survey that is quick on the loader's own workers is not worth more processes."""
_HEADERS_IN_A_TIMEOUT = 10_000
"""Headers get `survey_timeout` once more for every so many samples, so that a corpus is not cut short for its size."""
_DRAWN_APART = 1.25
"""How far two draws of one batch may differ and still count as the same."""
_UNDERESTIMATE = 1.05
"""A sample that is so much larger than its estimate shows that the headers do not tell all."""


def _spread(count: int) -> list[int]:
    """Every place in an epoch: the ends first, and then ever closer together."""
    places, step = dict.fromkeys([0, count - 1]), 1 << count.bit_length()
    while step := step // 2:
        places.update(dict.fromkeys(range(0, count, step)))
    return list(places) if count else []


class Surveyor:
    def __init__(
        self,
        loader: DataLoader[Any],
        found: Findings,
        seconds: float,
        progress: Callable[..., None],
        *,
        workers: int,
        most: int,
    ) -> None:
        assert found.order is not None
        self._loader, self._found, self._order, self._progress = loader, found, found.order, progress
        self._workers = workers_for(loader, workers) if workers else 0
        self._seconds, self._deadline, self._most = seconds, time.monotonic() + seconds, most
        self._samples: dict[Any, tuple[int, ...]] = {}
        self._lists: dict[Any, Any] = {}
        """The indices that are lists, by the tuples that stand for them in `_samples`."""
        self._kinds: set[object] = set()
        self._kept_bytes = 0
        self._in_brief: Callable[[Any], Any] = lambda indices: indices

    def run_or_recall(self, shelf: Shelf, name: str, *, other_ranks: bool, first: Probe) -> None:
        """As `run`, unless an earlier pass has done that. What an earlier check has read is not read again."""
        if self._recall(shelf.find(name)):
            return
        self._recall(shelf.find_earlier(name))
        self.run(shelf, other_ranks=other_ranks, first=first)
        elements = sum(each.elements for each in self._found.descriptions.values())
        is_large = len(self._order) * self._found.largest_batch > _SMALL_CORPUS or elements > _FEW_ELEMENTS
        if is_large or not self._found.complete:
            state = self._samples, self._lists, self._kinds, self._kept_bytes
            shelf.keep(name, ({**vars(self._found), "order": None}, state, RandomNumbers()))

    def _recall(self, shelved: Any) -> bool:
        """Takes up a shelved survey, and says whether there was one."""
        if shelved:
            found, (self._samples, self._lists, self._kinds, self._kept_bytes), random_numbers = shelved
            vars(self._found).update(found, order=self._order)
            random_numbers.restore()
        return bool(shelved)

    def run(self, shelf: Shelf | None, *, other_ranks: bool, first: Probe) -> None:
        """Surveys the epoch into the findings.

        With a `shelf`, a large corpus may be measured by its headers. `first` is the probe of the first batch.
        """
        self._survey(shelf, other_ranks, first)
        seen = [*self._found.descriptions.values(), *(described for described, _ in self._found.worst)]
        largest = tuple(map(max, itertools.zip_longest(*(each.sizes for each in seen), fillvalue=0)))
        fullest = tuple(map(max, itertools.zip_longest(*(each.values for each in seen), fillvalue=0)))
        # No sample's sizes say which of them fills a fixed padding, so a small batch of one shape is taken whole.
        is_whole = len(self._kinds) < 2 and max(each.elements for each in seen) <= _SMALL_BATCH
        telling = Telling.of(self._loader, self._found.heaviest) if is_whole else self._telling_batch()
        self._found.telling = telling._replace(largest=largest, fullest=fullest)

    def _telling_batch(self) -> Telling:
        """The heaviest batch, to show changes to the dataset.

        It is loaded in each epoch, so its largest samples stand for it where they can.
        """
        heaviest = self._found.heaviest
        if self._has_numbers and type(heaviest) in (list, RepeatedIndices) and self._samples.keys() >= set(heaviest):
            columns = itertools.zip_longest(*(self._samples[index] for index in heaviest), fillvalue=0)
            largest = list(dict.fromkeys(heaviest[np.argmax(column)] for column in columns))
            # Any collator but PyTorch's may do something to a full batch alone, such as cut it to a budget.
            count = len(largest) + 1 if self._loader.collate_fn is default_collate else len(heaviest)
            brief = RepeatedIndices(itertools.islice(itertools.cycle(largest or heaviest[:1]), count))
            with contextlib.suppress(Exception):  # it may also refuse a sample that comes twice
                return Telling.of(self._loader, brief)
        return Telling.of(self._loader, heaviest)

    def _survey(self, shelf: Shelf | None, other_ranks: bool, first: Probe) -> None:
        """Reads the epoch, by its headers or whole, and adds the worst batches of another order or draw."""
        found, order, draws = self._found, self._order, first.draws
        unseen_too = other_ranks or found.repeats or (found.shuffled and self._leaves_samples_out)
        # A sampler that fills a budget makes no heavier batch in another order.
        mixes = (found.shuffled or found.repeats or other_ranks) and are_even(self._batches)
        if shelf and (estimates := self._estimate(shelf, unseen_too)) and self._read_by(estimates, first):
            sizes = np.c_[estimates.sizes, estimates.keys / estimates.keys.max(0)]  # the keys only break ties
            readable = ~estimates.is_unreadable
            found.indices, found.sizes = estimates.indices.tolist(), estimates.sizes
            if mixes:
                self._add_worst(estimates.indices[readable].tolist(), sizes[readable], len(order[0]))
            elif draws:
                self._add_largest_draw(found.heaviest, sizes[np.searchsorted(estimates.indices, found.heaviest)])
            return
        self._read_whole(may_spread=shelf is not None and not draws)
        read = len(order) - len(self._unread())
        of_all = f" of {found.length:,}" if math.isfinite(found.length) else ""
        found.complete, found.reached = read == len(order) and found.is_listed, f"{read:,}{of_all} batches"
        if read < len(order) or not self._samples:
            return
        if mixes and unseen_too and self._has_numbers:
            self._measure_unseen(len(order[0]), most=_UNSEEN_TO_TELL)
            if len(self._kinds) > 1 or found.repeats:
                self._measure_unseen(len(order[0]))
        if len(self._kinds) < 2:
            return
        fields = max(map(len, self._samples.values()))
        samples = {index: sizes for index, sizes in self._samples.items() if len(sizes) == fields}
        found.indices, found.sizes = list(samples), np.array(list(samples.values()))
        if mixes and fields:
            self._add_worst([self._lists.get(index, index) for index in samples], found.sizes, len(order[0]))
        elif draws and fields and samples.keys() >= set(own := hashable(found.heaviest)):
            self._add_largest_draw(list(found.heaviest), np.array([samples[index] for index in own]))

    def _read_whole(self, *, may_spread: bool) -> None:
        """Reads every batch that the time allows, with all its samples."""
        self._found.stands_for, self._in_brief = None, lambda indices: indices
        if may_spread and self._workers < cores():
            self._read(self._unread(), min(self._deadline, time.monotonic() + _SECONDS_ON_FEW_CORES))
            if time.monotonic() > self._deadline:
                return
            if self._unread() and (self._workers or self._is_same_in_a_worker()):
                self._workers = cores()
        self._read(self._unread(), self._deadline)

    def _unread(self) -> list[int]:
        """The places whose batches have not been loaded with all their samples."""
        whole = (place for place, indices in self._found.loaded_as.items() if not isinstance(indices, RepeatedIndices))
        done = {*whole, *self._found.unreadable}
        return [place for place in _spread(len(self._order)) if place not in done]

    def _is_same_in_a_worker(self) -> bool:
        """Whether a worker gives the same batches as this process did.

        A dataset that was not written for workers may pay no heed to the index, or give what cannot be sent.
        """
        places = list(self._found.descriptions)[:_FEWEST_BATCHES][::-1]
        try:
            pickle.dumps(self._found.kept[places[-1]])
            with reading(self._loader, [self._order[place] for place in places], 1) as reader:
                seen = [contents.describe(batch, len(sizes) or None) for batch, sizes in reader]
        except Exception:
            return False
        return os.path.isdir(OPEN_FILES) and seen == [self._found.descriptions[place] for place in places]

    @property
    def _leaves_samples_out(self) -> bool:
        """Whether another epoch may take samples that this one does not, as when they are drawn with replacement."""
        if self._loader.drop_last or hasattr(self._loader.sampler, "num_samples"):
            return True
        drawn = np.fromiter(itertools.chain.from_iterable(self._order) if self._has_numbers else (), np.int64)
        return len(np.unique(drawn)) < len(drawn)

    @property
    def _batches(self) -> list[Any]:
        """The order, if the loader makes batches of samples."""
        return self._order if self._loader.batch_sampler is not None else []

    @property
    def _has_numbers(self) -> bool:
        """Whether the loader makes batches of samples whose indices are integers."""
        return bool(self._batches) and all(isinstance(index, int | np.integer) for index in self._order[0])

    def _all_indices(self) -> range:
        dataset: Any = self._loader.dataset
        return range(len(dataset) if hasattr(dataset, "__len__") else 0)

    def _estimate(self, shelf: Shelf, unseen_too: bool) -> Estimates | None:
        """The samples' sizes by their headers. None for a small corpus, and where the headers do not tell."""
        if not self._has_numbers or not all(map(len, self._order)):
            return None
        indices = np.unique(
            np.fromiter(itertools.chain(*self._order, self._all_indices() if unseen_too else ()), np.int64)
        )
        if len(indices) <= _SMALL_CORPUS:
            return None
        progress = functools.partial(self._progress, "Reading the samples' headers")
        seconds = self._seconds * (1 + len(indices) / _HEADERS_IN_A_TIMEOUT)
        corpus = Corpus(self._loader, self._workers, shelf, time.monotonic() + seconds, progress)
        estimates, self._workers = corpus.estimate(indices), corpus.workers
        self._deadline = time.monotonic() + self._seconds
        return estimates

    def _read_by(self, estimates: Estimates, first: Probe) -> bool:
        """Reads the batches that stand for all, and says whether their samples bear the estimates out."""
        found, choice = self._found, choose_batches(self._order, estimates)
        if self._is_same_in_brief(in_brief(self._order[0], estimates), first):
            self._in_brief = functools.partial(in_brief, estimates=estimates)
        self._read([place for place in choice.places if place not in found.loaded_as], math.inf)
        if not estimates.is_whole:
            return False
        expected = estimates.sizes[np.searchsorted(estimates.indices, list(self._samples))]
        is_borne_out = first.draws or all(
            len(real) == len(guessed) and (real <= _UNDERESTIMATE * guessed).all()
            for real, guessed in zip(self._samples.values(), expected, strict=True)
        )
        raises_later = not found.unreadable.isdisjoint(choice.stands_for.tolist())
        if not is_borne_out or raises_later or (choice.unreadable and not found.unreadable):
            return False
        found.stands_for = choice.stands_for
        found.stands_for[list(found.descriptions)] = list(found.descriptions)
        found.complete = estimates.measured == len(estimates.indices) and found.is_listed
        found.reached = f"{estimates.measured:,} of {len(estimates.indices):,} samples"
        return True

    def _is_same_in_brief(self, brief: list[int], whole: Probe) -> bool:
        """Whether the batch is as large in brief as it is whole.

        A collator may drop a sample that comes twice, or refuse it.
        """
        try:
            sizes = probe(self._loader, brief).sizes
        except Exception:
            return False
        least = [size / (_DRAWN_APART if whole.draws else 1) for size in whole.sizes]
        return len(sizes) == len(least) and all(map(operator.ge, sizes, least))

    def _read(self, places: Sequence[int], deadline: float) -> None:
        found, order = self._found, [self._in_brief(self._order[place]) for place in places]
        if not places:
            return
        before = len(found.descriptions)
        with reading(self._loader, order, self._workers, collate=self._collate) as reader:
            for done, (place, indices) in enumerate(zip(places, order, strict=True), 1):
                try:
                    batch, sizes = next(reader)
                except Exception:
                    if not found.descriptions:
                        raise
                    found.unreadable.add(place)  # the script meets the error at that step
                else:
                    self._note(place, indices, batch, sizes)
                self._progress("Surveying the batches", before + done, before + len(places))
                if done >= self._most or (done >= _FEWEST_BATCHES and time.monotonic() > deadline):
                    break

    def _collate(self, samples: Any) -> Any:
        batch = self._loader.collate_fn(samples)
        return contents.for_sending(batch) if self._workers and contents.bytes_of(batch) >= _WHOLE_BYTES else batch

    def _note(self, place: int, indices: Any, batch: Any, sizes: list[tuple[int, ...]]) -> None:
        """Records a batch that was read, and keeps it while there is room."""
        found = self._found
        found.descriptions[place] = described = contents.describe(batch, len(sizes) or None)
        found.loaded_as[place] = indices
        if len(self._kinds) < 2:
            self._kinds.update(sizes or [described.sizes])
        if sizes:
            self._samples.update(zip(hashable(indices), sizes, strict=False))
            self._lists.update((tuple(each), each) for each in indices if isinstance(each, list))
        found.kept.pop(place, None)
        if self._kept_bytes < _KEPT_BYTES:
            is_whole = self._kept_bytes + contents.bytes_of(batch) < _WHOLE_BYTES
            kept = batch if is_whole else contents.without_large_floats(batch)
            # A batch from a worker lives in shared memory, and each of its tensors holds a file open.
            found.kept[place] = contents.in_own_memory(kept) if self._workers else kept
            self._kept_bytes += contents.bytes_of(kept)

    def _add_largest_draw(self, indices: list[Any], sizes: np.ndarray) -> None:
        if worst.draws_sizes(self._loader, [indices[int(sizes.sum(1).argmax())]]):
            self._add_worst(indices, sizes, len(indices))

    def _add_worst(self, indices: Sequence[Any], sizes: np.ndarray, count: int) -> None:
        known = self._found.worst
        for batch in worst.worst_batches(self._loader, indices, sizes, count, self._in_brief):
            described = contents.describe(batch, count)
            if all((described.sizes, described.is_padded) != (each.sizes, each.is_padded) for each, _ in known):
                known.append((described, batch))

    def _measure_unseen(self, size: int, most: int | None = None) -> None:
        """Measures the samples that went to other ranks or were left out so far, since they may come here later.

        With `most`, it takes only a spread of so many.
        """
        every = len(self._all_indices()) // most + 1 if most else 1
        unseen = [index for index in self._all_indices()[::every] if index not in self._samples]
        if not (groups := [unseen[start : start + size] for start in range(0, len(unseen), size)]):
            return
        with reading(self._loader, groups, self._workers, collate=len) as reader:
            for done, (indices, (_, sizes)) in enumerate(zip(groups, reader, strict=False)):
                self._samples.update(zip(indices, sizes, strict=False))
                self._kinds.update(sizes if len(self._kinds) < 2 else ())
                self._progress("Surveying the other ranks' samples", done, len(groups))
                if time.monotonic() > self._deadline:
                    self._found.complete = False
                    return
