"""The changes to a job's batches that can save memory. Each function gives ever stronger ones, to try in turn."""

import math
from collections.abc import Iterator

from oomcheck.analysis.remedies.changes import Change
from oomcheck.config.settings import DimSettings
from oomcheck.result import SafeLength
from oomcheck.workloads.model.workload import ModelCase

FEW_SAMPLES = 0.2
"""Dropping or cutting more of the data than this is not offered."""
_WASTEFUL = 4
"""A divisor that is this many times smaller than the safe size is not worth the exact effective batch."""


def smaller_batches(case: ModelCase, safe: int) -> Iterator[Change]:
    """Ever smaller batch sizes from `safe` down, each with the accumulation that about keeps the effective batch."""
    effective = case.workload.settings.batch_size * case.workload.settings.training.gradient_accumulation
    while safe > 0:
        size = next((size for size in range(safe, safe // _WASTEFUL, -1) if effective % size == 0), 0)
        steps = -(-effective // (size or safe))
        size = -(-effective // steps)
        kept = f"keeps the effective batch of {effective:,}"
        if size * steps != effective:
            kept = f"makes the effective batch {size * steps:,} instead of {effective:,}"
        action = f"use batch size {size:,} with {steps:,} accumulation steps, which {kept}"
        yield Change(
            action,
            {"batch_size": size, "training.gradient_accumulation": steps},
            keeps_training=size * steps == effective,
        )
        safe = size - 1


def smaller_budget(budget: float) -> Iterator[Change]:
    if budget:
        yield Change(f"lower the sampler's budget to {budget:g}", {"data.budget": budget}, keeps_training=False)


def smaller_evaluation_batch(size: int) -> Iterator[Change]:
    if size:
        yield Change(f"evaluate with batch size {size:,}", {"evaluation.batch_size": size})


def dropping(case: ModelCase, safe: SafeLength) -> Iterator[Change]:
    dim = case.workload.settings.dims[safe.dim]
    assert isinstance(dim, DimSettings)
    for length, samples in _limits(case, safe):
        before_stretch = math.floor((length - dim.add) / dim.stretch) + dim.add
        yield Change(f"drop {samples}", {f"dims.{safe.dim}.drop_above": before_stretch}, keeps_training=False)


def cutting(case: ModelCase, safe: SafeLength) -> Iterator[Change]:
    for length, samples in _limits(case, safe):
        yield Change(f"cut {samples} to that length", {f"dims.{safe.dim}.truncate_to": length}, keeps_training=False)


def _limits(case: ModelCase, safe: SafeLength) -> Iterator[tuple[int, str]]:
    """The safe length and two below it, each with words for the samples above it, while those are few."""
    assert case.workload.datasets.training
    lengths = case.workload.datasets.training.lengths[safe.dim]
    for length in (int(safe.length * share) for share in (1, 0.95, 0.85)):
        count = int((lengths > length).sum())
        if length and 0 < count <= len(lengths) * FEW_SAMPLES:
            noun, share = "sample" if count == 1 else "samples", f"{100 * count / len(lengths):.2g}%"
            yield length, f"the {count:,} {noun} ({share} of the data) with {safe.dim} above {length:,}"
