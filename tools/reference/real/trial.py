"""One run of a case on the mock GPU, in a fork."""

import gc
import importlib
import re
from typing import Any

from tools.mockcuda.forks import in_fork
from tools.reference.real.case import Case


def preload(case: Case) -> None:
    """Imports what each run of the case would import. It fixes the allocator's settings to the case's."""
    case.set_up_mock()
    modules = ["tools.reference.real.loop", "torch._dynamo"]
    if "huggingface" in case.config["model"]:
        modules += ["transformers.modeling_utils", "transformers.generation.utils"]
    elif not (where := case.config["model"]["factory"].rsplit(":", 1)[0]).endswith(".py"):
        modules.append(where)
    for module in modules:
        importlib.import_module(module)
    gc.freeze()


def trial(case: Case, capacity_mib: int | None = None, snapshot: str | None = None) -> dict[str, Any]:
    """The peaks, up to the failure if there is one, and the failure."""
    return in_fork(lambda: run_here(case, capacity_mib, snapshot), seconds=3600, resident=16 << 30)


def run_here(case: Case, capacity_mib: int | None = None, snapshot: str | None = None) -> dict[str, Any]:
    case.set_up_mock(capacity_mib)
    import torch

    from tools.reference.real.loop import Run

    if snapshot:
        torch.cuda.memory._record_memory_history(stacks="python")
    position, failure = {"epoch": 0, "step": 0}, None
    try:
        Run(case).train(position)
    except torch.OutOfMemoryError as error:
        failure = {**position, "request": re.findall(r"allocate ([\d.]+ \w+)", str(error))[0]}
    if snapshot:
        torch.cuda.memory._dump_snapshot(snapshot)
    return {
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "failure": failure,
    }
