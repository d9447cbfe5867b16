"""Whole jobs in the reference loop, which shares no code with oomcheck: their peaks, and the least room they run in."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from tools.accuracy.peaks import PUBLISHED
from tools.measure_card import context
from tools.measure_card.allocations import allow
from tools.measure_card.isolation import Row, one_line, shuffled
from tools.mockcuda.forks import ForkFailed, in_fork
from tools.reference.real.case import CASES, Case
from tools.reference.real.trial import preload, run_here
from tools.zoo import answers, catalogue
from tools.zoo.preload import preload as preload_zoo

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
    """`crowded` tells that other processes left less than the room, so a failure says nothing of the job."""
    allow(room)
    # Weights that were never filled may not be numbers, and then a GradScaler would let no optimizer step.
    with mock.patch("torch.amp.GradScaler._maybe_opt_step", lambda _, optimizer, *__: optimizer.step()):
        found = run_here(case)
    return {**found, "crowded": torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < room}


def run_in(case: Case, room: int = _ROOM) -> Row:
    """Each run has a process of its own, since PyTorch remembers which of cuDNN's plans it could afford."""
    try:
        return in_fork(partial(_run, case, room), resident=16 << 30, quiet=True)
    except ForkFailed as error:
        return {"failure": one_line(error)}


def _least_room(case: Case) -> Row:
    preload(case)
    found = run_in(case)
    if failure := found.pop("failure"):
        return {"skipped": failure}
    fails, runs, failure = found["peak_reserved_bytes"] // 2, found["peak_reserved_bytes"], None
    for _ in range(_HALVINGS):
        room = (fails + runs) // 2
        trial = run_in(case, room)
        fails, runs, failure = (room, runs, trial) if trial["failure"] else (fails, room, failure)
    return {**found, "fails_in_bytes": fails, "runs_in_bytes": runs, "last_failure": failure}


def least_rooms(share: slice) -> Iterator[Row]:
    for name, case in shuffled(list(cases().items()))[share]:
        yield {"job": name, **_least_room(case)}


def _whole_card(case: Case) -> Row:
    return {**_run(case, _ROOM), **context.outside()}


def contexts(share: slice) -> Iterator[Row]:
    """The memory outside the allocator after each job. Nothing else may run meanwhile."""
    for name, case in shuffled(list(cases().items()))[share]:
        preload(case)
        yield {"job": name, **in_fork(partial(_whole_card, case), resident=16 << 30, quiet=True)}


def zoo(share: slice) -> Iterator[Row]:
    """The peaks of each job in tools/zoo that its library can run."""
    Case(catalogue.COMMON, Path.cwd()).set_up_mock()
    known, configs = answers.load(), catalogue.jobs()
    preload_zoo("tools.reference.real.loop")
    for name in shuffled([name for name in configs if known.get(name, {}).get("status") != "invalid"])[share]:
        yield {"job": name, **run_in(Case(configs[name], Path.cwd()))}
