"""What a child's Python does as it starts, before it is known to need the tracer. It imports no installed library."""

import contextlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple

from oomcheck.command.stand_ins import FOLDER
from oomcheck.patching import wrap_on_import

GUARD, FOREIGN, UNTRACED = "guard", "foreign", "untraced"
"""Files in the pass's folder: how to join its guard, a Python with no oomcheck, and one that could not be traced."""
_TRACED = "traced "
STARTED_AT = "OOMCHECK_STARTED_AT"
"""The variable that tells a `multiprocessing.Process` which line of the user's has started it."""


class Untraced(NamedTuple):
    program: str
    line: str
    """Empty if a library started it."""


def join_guard() -> None:
    """Joins the part of the guard that lets saves seem to succeed. The kernel's part is inherited."""
    with open(os.path.join(os.environ[FOLDER], GUARD), "rb") as file:
        if redirect := pickle.load(file):
            redirect.join()


def note_untraced() -> None:
    """Says that this process, which `multiprocessing` has started, uses the GPU."""
    line = os.environ.get(STARTED_AT, "")
    with open(os.path.join(os.environ[FOLDER], UNTRACED), "a") as file:
        file.write(f"{sys.argv[0]}\0{line}\0")


def untraced() -> Untraced | None:
    """The first process that called `note_untraced`, if any."""
    with contextlib.suppress(FileNotFoundError), open(os.path.join(os.environ[FOLDER], UNTRACED)) as file:
        if len(words := file.read().split("\0")) > 2:
            return Untraced(*words[:2])
    return None


def traced_processes() -> set[str]:
    """One name for each child that has turned to the tracer and has not ended."""
    return {name for name in os.listdir(os.environ[FOLDER]) if name.startswith(_TRACED)}


def note_traced(*, has_ended: bool) -> None:
    path = Path(os.environ[FOLDER], f"{_TRACED}{os.getpid()}")
    if has_ended:
        path.unlink(missing_ok=True)
    else:
        path.touch()


def report_any_use_of_cards() -> None:
    """Has any use of the GPU in this process noted as untraced.

    A backward pass counts too, since a process that finds no card may train on the CPU in its place.
    """

    def noting(original: Any, *args: Any, **kwargs: Any) -> Any:
        note_untraced()
        return original(*args, **kwargs)

    wrap_on_import("torch.cuda", "_lazy_init", noting)
    wrap_on_import("torch.distributed.distributed_c10d", "init_process_group", noting)
    wrap_on_import("torch.autograd", "backward", noting)
