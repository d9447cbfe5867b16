"""Runs the zoo on the mock GPU and updates answers.json.

Usage: tools/mockcuda/run PYTHON -m tools.zoo.record [PATTERN...]
"""

import argparse
import re
import time
from functools import partial
from pathlib import Path
from typing import Any

from tools.mockcuda.forks import ForkFailed, in_fork
from tools.reference.real.case import Case
from tools.zoo import answers
from tools.zoo.catalogue import COMMON, jobs
from tools.zoo.preload import preload

MOCK_LIMITS = re.compile(r"(?i)mock GPU|CUDA (driver )?error|cuFFT|cusolver|CUBLAS_STATUS|CUDNN_STATUS|triton|libcuda")
ROUTERS = re.compile(r"Expert|Router|MoE|Moe")
ROUTING = "routing among experts depends on values"


def measure(config: dict[str, Any], snapshot: str | None) -> dict[str, Any]:
    import torch

    from tools.reference.real.loop import Run

    if snapshot:
        torch.cuda.memory._record_memory_history(stacks="python")

    def note_routing(module: torch.nn.Module, inputs: Any) -> None:
        if ROUTERS.search(type(module).__name__) and hasattr(module, "experts") | hasattr(module, "num_experts"):
            raise NotImplementedError(ROUTING)

    torch.nn.modules.module.register_module_forward_pre_hook(note_routing)
    try:
        Run(Case(config, Path.cwd())).train({})
    except Exception as error:
        reason = summary(error)
        if ROUTING in reason:
            return {"status": "unjudged", "reason": ROUTING}
        return {"status": "unjudged" if MOCK_LIMITS.search(reason) else "invalid", "reason": reason}
    if snapshot:
        torch.cuda.memory._dump_snapshot(snapshot)
    return {
        "status": "measured",
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
    }


def summary(error: Exception) -> str:
    """One line, with no folder of the machine that recorded it."""
    text = re.sub(r"(?<![\w:/])/(?:[\w.-]+/)+", "", " ".join(str(error).split()))
    return f"{type(error).__name__}: {text[:200]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="parts of job names, or globs")
    parser.add_argument("--redo", nargs="+", help="only jobs with one of these statuses; `new` is those with none")
    parser.add_argument("--seconds", type=float, default=60, help="processor time allowed for a job")
    parser.add_argument("--snapshot", help="write the last job's allocations, for pytorch.org/memory_viz")
    options = parser.parse_args()
    Case(COMMON, Path.cwd()).set_up_mock()
    chosen, known = jobs(options.patterns), answers.load()
    preload("tools.reference.real.loop")
    for name, config in chosen.items():
        if options.redo and known.get(name, {}).get("status", "new") not in options.redo:
            continue
        started = time.monotonic()
        try:
            entry = in_fork(partial(measure, config, options.snapshot), seconds=options.seconds, quiet=True)
        except ForkFailed as failure:
            entry = {"status": "unjudged", "reason": f"the run on the mock GPU {failure}"}
        answers.save({**answers.load(), name: entry})
        print(f"{name:45} {time.monotonic() - started:5.1f}s", *entry.values(), flush=True)


if __name__ == "__main__":
    main()
