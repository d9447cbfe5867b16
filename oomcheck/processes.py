"""The command that runs one of our modules in a process of its own, and how many can run at once."""

import os
import sys

from oomcheck.locations import PACKAGE

_PARENT = os.path.dirname(os.path.dirname(PACKAGE))


def python_command(module: str, *arguments: str | int) -> list[str]:
    """The command that calls the module's `main` with the arguments, able to import all that the caller can."""
    path = dict.fromkeys(os.path.abspath(folder) for folder in [*sys.path, _PARENT, ""])
    boot = f"import sys; sys.path = sys.argv[1:]; del sys.argv[1:]; import {module} as m; m.main(*{arguments!a})"
    return [sys.executable, "-c", boot, *path]


def cores() -> int:
    """The number of cores that this process may use, which in a cluster's job is less than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_cards() -> list[str]:
    """The cards that this process's `CUDA_VISIBLE_DEVICES` names."""
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
