"""What a child's Python does as it starts, before it is known to need the tracer. It imports no installed library."""

import os
import pickle
import sys
from typing import Any

from oomcheck.command.stand_ins import FOLDER
from oomcheck.patching import wrap_on_import

GUARD, FOREIGN, UNTRACED = "guard", "foreign", "untraced"
"""Files in the pass's folder: how to join its guard, a Python with no oomcheck, and one that could not be traced."""


def join_guard() -> None:
    """The kernel's part of the guard is inherited. This adds the part that lets saves seem to succeed."""
    with open(os.path.join(os.environ[FOLDER], GUARD), "rb") as file:
        if redirect := pickle.load(file):
            redirect.join()


def note_untraced() -> None:
    with open(os.path.join(os.environ[FOLDER], UNTRACED), "w") as file:
        file.write(sys.argv[0])


def report_any_use_of_cards() -> None:
    """A backward pass counts too, since a process that finds no card may train on the CPU in its place."""

    def noting(original: Any, *args: Any, **kwargs: Any) -> Any:
        note_untraced()
        return original(*args, **kwargs)

    wrap_on_import("torch.cuda", "_lazy_init", noting)
    wrap_on_import("torch.autograd", "backward", noting)
