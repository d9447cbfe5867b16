"""The largest batch size, length and budget that fit, and the smallest card. Each answer has itself been replayed."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from oomcheck.analysis.case import Case, safe_room
from oomcheck.analysis.schedule.batch_table import world_size
from oomcheck.analysis.search.boundary import find_boundary
from oomcheck.analysis.study import Study
from oomcheck.config.limits import MAX_BATCH_SIZE
from oomcheck.config.settings import DataSettings
from oomcheck.data import Samples, bucket_of
from oomcheck.errors import InputError, TraceError
from oomcheck.gpus import Gpu, catalogue, resolve_gpu
from oomcheck.result import Bucket, SafeBudget, SafeLength, SmallestCard
from oomcheck.trace.evaluate import as_columns, shape_at

_CLEARLY_OVER = 1.05
_CARDS_TRIED = 4


class Search:
    """Cases that differ in one number, of which `known` has the value `at`."""

    def __init__(self, known: Case, at: int, make: Callable[[int], Case]) -> None:
        self._known, self._at, self._make = known, at, make
        self._kept = {at: known}
        self.room = known.usable(safe_room(known.gpu))
        self.estimate = cache(self._estimate)

    def boundary(self, highest: int, *, cheap_from: int = 1) -> int:
        """The largest number that fits but for doubts, while the next one does not; 0 if there is none."""
        start = min(self._at, highest)
        number = find_boundary(self.passes, self.estimate, self.room, start, highest, cheap_from=cheap_from)
        while number and not (self.passes(number) and self._case(number).survives()):
            number -= 1
        return number

    def passes(self, number: int) -> bool:
        """A case that cannot be formed or traced does not."""
        try:
            case = self._case(number)
            if not case.keeps_margin() or (case.doubts and not self._known.doubts):
                return False
        except (InputError, TraceError):
            return False
        self._kept = {self._at: self._known, number: case}
        return True

    def _estimate(self, number: int) -> float:
        try:
            return self._case(number).estimate()
        except (InputError, TraceError):
            return math.inf

    def _case(self, number: int) -> Case:
        return self._kept.get(number) or self._make(number)


class _BatchSearch(Search):
    def passes(self, number: int) -> bool:
        """A batch of 1 needs a trace of its own, which is spared when the sizes above it show it to be hopeless."""
        if number == 1 < self._at and self.room * _CLEARLY_OVER < 2 * self.estimate(2) - self.estimate(3) < math.inf:
            return False
        return super().passes(number)


def anticipate_largest_batch(study: Study, case: Case) -> None:
    """A trace of a batch of 1 holds for no other size, so the one that the search needs is made beside it."""
    if case.settings.batch_size == 1:
        with contextlib.suppress(InputError):
            study.case(case.settings.model_copy(update={"batch_size": 2}), case.datasets).anticipate()


def largest_batch(study: Study, case: Case) -> int:
    """The largest batch size at which the run survives, doubts aside."""
    samples, settings = case.datasets.training, case.settings

    def of_size(size: int) -> Case:
        return study.case(settings.model_copy(update={"batch_size": size}), case.datasets)

    highest = min(len(samples), MAX_BATCH_SIZE) if samples else MAX_BATCH_SIZE
    return _BatchSearch(case, settings.batch_size, of_size).boundary(highest, cheap_from=2)


def largest_evaluation_batch(study: Study, case: Case) -> int:
    settings, evaluation = case.settings, case.settings.evaluation
    assert evaluation

    def of_size(size: int) -> Case:
        changed = evaluation.model_copy(update={"batch_size": size})
        return study.case(settings.model_copy(update={"evaluation": changed}), case.datasets)

    size = evaluation.batch_size or settings.batch_size
    return _BatchSearch(case, size, of_size).boundary(size, cheap_from=2)


def longest_length(study: Study, case: Case) -> SafeLength | None:
    """In the dim that weighs most. None when no dim varies."""
    samples = case.datasets.training
    if samples is None or not samples.lengths:
        return None
    dim = _weightiest_dim(case, samples)
    lengths = np.unique(samples.lengths[dim])

    def without_longer(count: int) -> Case:
        return study.case(case.settings, case.datasets._replace(training=samples.up_to(dim, lengths[count - 1])))

    count = Search(case, len(lengths), without_longer).boundary(len(lengths))
    length = int(lengths[count - 1]) if count else 0
    above = int((samples.lengths[dim] > length).sum())
    return SafeLength(dim, length, above, above / len(samples), int(lengths[-1]))


def _weightiest_dim(case: Case, samples: Samples) -> str:
    row = int(case.weights.training.argmax())
    traced, shape = case.coverage.traced_at(row), shape_at(case.coverage.shapes, row)
    halved = [
        {**shape, name: shape[name] // 2 + 1, f"{name}.total": shape[f"{name}.total"] // 2 + 1}
        for name in samples.lengths
    ]
    peaks = traced.peaks_over(as_columns(halved), case.scratch(), elastic=False)
    pinned = [name for name in samples.lengths if name in traced.trace.pinned]
    return pinned[0] if pinned else list(samples.lengths)[int(peaks.argmin())]


def largest_budget(study: Study, case: Case, *, buckets: bool = True) -> SafeBudget:
    """For a dynamic sampler. The budget is found to a hundredth of its leading digit."""
    data, samples = case.settings.data, case.datasets.training
    assert data and data.budget and samples
    digits = 2 - math.floor(math.log10(data.budget))
    start = round(data.budget * 10**digits)

    def budget_at(count: int) -> float:
        return float(data.budget or 0) if count == start else round(count / 10**digits, digits)

    def with_budget(count: int) -> Case:
        changed = data.model_copy(update={"budget": budget_at(count)})
        return study.case(case.settings.model_copy(update={"data": changed}), case.datasets)

    everything = math.ceil(
        float(samples.values.max()) * min(data.max_batch_size or math.inf, len(samples)) * 10**digits
    )
    safe = budget_at(Search(case, start, with_budget).boundary(max(everything, start)))
    sizes = list(_bucket_sizes(study, case, data, samples))[::-1] if buckets else []
    return SafeBudget(data.budget, safe, samples.first or "", sizes)


def _bucket_sizes(study: Study, case: Case, data: DataSettings, samples: Samples) -> Iterator[Bucket]:
    """Each bucket is taken alone, as a few steps in which every batch is padded to the bucket's longest samples."""
    bucket = bucket_of(samples, data)
    steps = 3 * case.settings.training.gradient_accumulation
    training = case.settings.training.model_copy(update={"max_steps": steps})
    alone = DataSettings.model_validate({"count": 1, "sampler": "sequential", "epochs": steps})
    settings = case.settings.model_copy(update={"data": alone, "training": training})
    size = 2
    for number in np.unique(bucket)[::-1]:
        members = samples.select(bucket == number)

        def of_size(count: int, members: Samples = members) -> Case:
            batch = _longest_copies(members, count * world_size(settings))
            return study.case(settings.model_copy(update={"batch_size": count}), case.datasets._replace(training=batch))

        size = _BatchSearch(of_size(size), size, of_size).boundary(max(len(samples), size), cheap_from=2)
        longest = int(members.padded(members.first, members.sort_key.max())) if members.first else 0
        yield Bucket(longest, len(members), size)
        size = max(size, 2)


def _longest_copies(samples: Samples, count: int) -> Samples:
    """So many samples of the longest lengths. The last is shorter if the lengths differ, so that there is padding."""
    lengths = {name: np.full(count, column.max()) for name, column in samples.lengths.items()}
    for name, column in lengths.items():
        column[-1] -= count > 1 and np.ptp(samples.lengths[name]) > 0
    return replace(samples, lengths=lengths, values=np.ones(count), rows=np.zeros(count, int), memo={})


def roomy_cards(case: Case) -> Iterator[Gpu]:
    """The catalogue's cards that may be enough, smallest first, one of each size.

    None is older than the job's own card (or than Ampere), since its kernels could take more memory. Among cards that
    are sold as one size, one that has the same kernels, and so needs no new trace, comes first.
    """
    own, settings, need = case.gpu, case.settings, case.estimate()
    offered: set[int] = set()
    kernels = (own.capability, own.multiprocessors)

    for card in sorted(
        catalogue(), key=lambda c: (c.label_gb, (c.capability, c.multiprocessors) != kernels, -c.capacity_bytes)
    ):
        if card.label_gb in offered or card.capacity_bytes < need or card.capability < min(own.capability, (8, 0)):
            continue
        changed = settings.gpu.model_copy(update={"name": card.key, "memory": None, "overhead": None})
        try:
            gpu = resolve_gpu(changed, settings.distributed)
        except InputError:
            continue
        if safe_room(gpu) >= need:
            offered.add(card.label_gb)
            yield gpu


def smallest_card(case: Case) -> SmallestCard | None:
    """For a job that fits: the smallest card on which the same kernels would, if that is smaller than its own."""
    for gpu, _ in zip(roomy_cards(case), range(_CARDS_TRIED), strict=False):
        if gpu.capacity_bytes > case.gpu.capacity_bytes * 0.95:
            break
        if case.survives(gpu):
            return SmallestCard(gpu.key, gpu.name, gpu.capacity_bytes)
    return None
