"""What nvidia-smi shows for a job: a likely figure, and the range in which drivers and cuDNN leave it."""

import math
import os
from typing import NamedTuple

from oomcheck.allocator.caching import CACHE_TOLERANCE
from oomcheck.analysis.case import Case
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.trace.format import Certainty
from oomcheck.units import format_bytes as size

EAGER_CONTEXT_BYTES = round(1.8 * 2**30)
"""The top of the 0.7 to 1.8 GiB that public reports give for a context that loads every kernel at its start."""
WINOGRAD_FACTOR = 2 * (6 * 6) / (4 * 4)
"""Winograd's F(4x4, 3x3) holds a 6x6 tile for each 4x4 of the input and of the output, where our fp32 estimate holds
one copy of the input. A public profile of ResNet-50 on a V100 shows it: 110 MiB for an input of 24.5 MiB."""


class ShownMemory(NamedTuple):
    low: int
    """The tensors and the overhead, with nothing cached."""
    likely: int
    high: int
    cache: int
    """What a less lucky order of blocks would add."""
    context: int
    """What a context with eager loading would add."""
    workspace: int
    """What a roomier convolution plan would add. It needs a segment of its own, which then stays cached."""


def reading(case: Case[AnyWorkload]) -> ShownMemory:
    gpu, replayed = case.gpu, case.reported
    assert replayed.peak
    record = replayed.peak[1]
    blocks = zip(record.held, record.prepared.program.tensors, strict=True)
    largest = max((size for size, tensor in blocks if tensor.certainty == Certainty.ELASTIC), default=0)
    workspace = math.ceil(WINOGRAD_FACTOR * largest)
    is_eager = os.environ.get("CUDA_MODULE_LOADING") == "EAGER"  # lazy is the default since CUDA 11.7 and torch 1.13
    context = max(EAGER_CONTEXT_BYTES - gpu.context_bytes, 0) if is_eager and gpu.context_bytes is not None else 0
    likely = replayed.reserved + gpu.overhead_bytes
    cache = math.ceil(CACHE_TOLERANCE * replayed.reserved)
    high = likely + cache + context + workspace
    if case.reported_room is not None:
        high = max(min(high, gpu.capacity_bytes), likely)
    # Benchmark trials are in the allocated peak, but are given back at once.
    tensors = int(case.run.highest_peak) if Certainty.TRIAL in case.certainties else replayed.allocated
    return ShownMemory(min(tensors + gpu.overhead_bytes, likely), likely, high, cache, context, workspace)


def explanation(found: ShownMemory) -> list[str]:
    """Why the figure is a range, as one assumption."""
    causes = [
        f"up to {size(extra)} more {cause}"
        for extra, cause in (
            (found.cache, "if it caches more"),
            (found.context, "since CUDA_MODULE_LOADING is EAGER"),
            (found.workspace, "if cuDNN picks a convolution plan with a larger workspace because there is room"),
        )
        if extra
    ]
    if not causes or found.low == found.high:
        return []
    return [
        f"nvidia-smi may show {size(found.low)} to {size(found.high)}: less than {size(found.likely)} if PyTorch "
        f"caches less, {', '.join(causes)}."
    ]
