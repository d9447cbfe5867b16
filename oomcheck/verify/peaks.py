"""What a process that has run a job on the GPU tells `verify`."""

from collections.abc import Iterable
from typing import Any

import torch


def measured(overflow: BaseException | None, assumptions: Iterable[str]) -> dict[str, Any]:
    alone: list[str] = []
    if torch.distributed.is_initialized():
        alone.append("One rank ran, with no communication, so NCCL took no memory.")
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "overflow": overflow and str(overflow).partition(" GPU ")[0],
        "assumptions": [*alone, *assumptions],
    }
