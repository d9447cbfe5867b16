"""Whole jobs in the reference loop, which shares no code with oomcheck: their peaks, and the least room they run in."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

from tools.accuracy.peaks import PUBLISHED
from tools.measure_card.isolation import Row, one_line
from tools.mockcuda.forks import ForkFailed, in_fork
from tools.reference.real.case import CASES, Case
from tools.reference.real.trial import preload, run_here

_HALVINGS = 6
"""Of the span from half the reserved peak to all of it, which leaves under 1%."""
_ROOM = 24 << 30
"""A job that needs more is left out, so that several can share a large card."""


def cases() -> dict[str, Case]:
    """The reference cases of one card, and the jobs whose published nvidia-smi figures are far above oomcheck's."""
    found = {
        path.stem: Case.load(path) for family in ("core", "speech") for path in sorted(CASES.glob(f"{family}/*.yaml"))
    }
    for name, job in PUBLISHED.items():
        if job["set"] == "GPUMemNet" and job["config"]["batch_size"] == 32:
            found[name] = Case({**job["config"], "gpu": {"name": job["config"]["gpu"]}}, CASES)
    return found


def _run(case: Case, room: int) -> Row:
    import torch

    torch.cuda.set_per_process_memory_fraction(min(room / torch.cuda.mem_get_info()[1], 1.0))
    # Weights that were never filled may not be numbers, and then a GradScaler would let no optimizer step.
    with mock.patch("torch.amp.GradScaler._maybe_opt_step", lambda _, optimizer, *__: optimizer.step()):
        return run_here(case)


def measure_job(name: str) -> Row:
    case = cases()[name]
    try:
        preload(case)
        found = in_fork(partial(_run, case, _ROOM), resident=16 << 30)
        if found.pop("failure"):
            return {"job": name, "skipped": "too large"}
        fails, runs = found["peak_reserved_bytes"] // 2, found["peak_reserved_bytes"]
        for _ in range(_HALVINGS):
            room = (fails + runs) // 2
            failed = in_fork(partial(_run, case, room), resident=16 << 30)["failure"]
            fails, runs = (room, runs) if failed else (fails, room)
    except ForkFailed as error:
        return {"job": name, "error": one_line(error)}
    return {"job": name, **found, "fails_in_bytes": fails, "runs_in_bytes": runs}


def measure() -> Iterator[Row]:
    """Each run has a process of its own, since PyTorch remembers which of cuDNN's plans it could afford."""
    return map(measure_job, cases())
