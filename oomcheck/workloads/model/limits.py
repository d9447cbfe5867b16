"""The longest length, the largest budget and the largest evaluation batch that fit."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from oomcheck.analysis.search.limits import BatchSearch, Search, largest_batch
from oomcheck.config.settings import DataSettings
from oomcheck.data import Samples, bucket_of
from oomcheck.result import Bucket, SafeBudget, SafeLength
from oomcheck.trace.evaluate import as_columns, shape_at
from oomcheck.trace.symbols import Suffix
from oomcheck.workloads.compiled import is_compiled, largest_compiled_batch
from oomcheck.workloads.model.batches import world_size
from oomcheck.workloads.model.workload import ModelCase, ModelWorkload


def largest_training_batch(case: ModelCase) -> int:
    size = None
    if is_compiled(case):
        size = largest_compiled_batch(case, lambda: case.workload.changed(compile_any_size=True))
    return largest_batch(case) if size is None else size


def largest_evaluation_batch(case: ModelCase) -> int:
    settings, evaluation = case.workload.settings, case.workload.settings.evaluation
    assert evaluation

    def of_size(size: int) -> ModelWorkload:
        changed = evaluation.model_copy(update={"batch_size": size})
        return case.workload.changed(evaluation=changed)

    size = evaluation.batch_size or settings.batch_size
    return BatchSearch(case, size, of_size).boundary(size, cheap_from=2)


def longest_length(case: ModelCase) -> SafeLength | None:
    """The longest safe length in the dim that weighs most. None when no dim varies."""
    samples = case.workload.datasets.training
    if samples is None or not samples.lengths:
        return None
    dim = _weightiest_dim(case, samples)
    lengths = np.unique(samples.lengths[dim])

    def without_longer(count: int) -> ModelWorkload:
        return case.workload.changed(case.workload.datasets._replace(training=samples.up_to(dim, lengths[count - 1])))

    count = Search(case, len(lengths), without_longer).boundary(len(lengths))
    length = int(lengths[count - 1]) if count else 0
    above = int((samples.lengths[dim] > length).sum())
    return SafeLength(dim, length, above, above / len(samples), int(lengths[-1]))


def _weightiest_dim(case: ModelCase, samples: Samples) -> str:
    """The first dim that the trace pins, or else the dim whose halving lowers the peak most."""
    row = int(case.workload.start.peaks.training.argmax())
    traced, shape = case.workload.start.coverage.traced_at(row), shape_at(case.workload.start.coverage.shapes, row)
    halved = [
        {**shape, name: shape[name] // 2 + 1, Suffix.TOTAL.of(name): shape[Suffix.TOTAL.of(name)] // 2 + 1}
        for name in samples.lengths
    ]
    peaks = traced.peaks_over(as_columns(halved), case.workload.scratch(), elastic=False)
    pinned = [name for name in samples.lengths if name in traced.trace.pinned]
    return pinned[0] if pinned else list(samples.lengths)[int(peaks.argmin())]


def largest_budget(case: ModelCase, *, buckets: bool = True) -> SafeBudget:
    """The largest safe budget of a dynamic sampler, found to a hundredth of its leading digit."""
    data, samples = case.workload.settings.data, case.workload.datasets.training
    assert data and data.budget and samples
    digits = 2 - math.floor(math.log10(data.budget))
    start = round(data.budget * 10**digits)

    def budget_at(count: int) -> float:
        return float(data.budget or 0) if count == start else round(count / 10**digits, digits)

    def with_budget(count: int) -> ModelWorkload:
        changed = data.model_copy(update={"budget": budget_at(count)})
        return case.workload.changed(data=changed)

    everything = math.ceil(
        float(samples.values.max()) * min(data.max_batch_size or math.inf, len(samples)) * 10**digits
    )
    safe = budget_at(Search(case, start, with_budget).boundary(max(everything, start)))
    sizes = list(_bucket_sizes(case, data, samples))[::-1] if buckets else []
    return SafeBudget(data.budget, safe, samples.first or "", sizes)


def _bucket_sizes(case: ModelCase, data: DataSettings, samples: Samples) -> Iterator[Bucket]:
    """The largest safe batch of each bucket, the longest bucket first.

    Each bucket is taken alone, as a few steps in which every batch is padded to the bucket's longest samples.
    """
    bucket = bucket_of(samples, data)
    steps = 3 * case.workload.settings.training.gradient_accumulation
    training = case.workload.settings.training.model_copy(update={"max_steps": steps})
    alone = DataSettings.model_validate({"count": 1, "sampler": "sequential", "epochs": steps})
    size = 2
    for number in np.unique(bucket)[::-1]:
        members = samples.select(bucket == number)

        def of_size(count: int, members: Samples = members) -> ModelWorkload:
            batch = _longest_copies(members, count * world_size(case.workload.settings))
            return case.workload.changed(
                case.workload.datasets._replace(training=batch), batch_size=count, data=alone, training=training
            )

        size = BatchSearch(case.instead(of_size(size)), size, of_size).boundary(max(len(samples), size), cheap_from=2)
        longest = int(members.padded(members.first, members.sort_key.max())) if members.first else 0
        yield Bucket(longest, len(members), size)
        size = max(size, 2)


def _longest_copies(samples: Samples, count: int) -> Samples:
    """So many samples of the longest lengths. The last is shorter if the lengths differ, so that there is padding."""
    lengths = {name: np.full(count, column.max()) for name, column in samples.lengths.items()}
    for name, column in lengths.items():
        if count > 1 and np.ptp(samples.lengths[name]) > 0:
            column[-1] -= 1
    return replace(samples, lengths=lengths, values=np.ones(count), rows=np.zeros(count, int), memo={})
