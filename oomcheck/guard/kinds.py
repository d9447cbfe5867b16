"""Which guard this system can give."""

import functools
import os
import shutil
import subprocess
import sys
from typing import Literal

from oomcheck.errors import InputError
from oomcheck.guard import landlock, seccomp
from oomcheck.guard.scratch import make_scratch, remove_tree
from oomcheck.guard.system import own_program

GuardKind = Literal["overlay", "landlock", "sandbox-exec"]

_SETTINGS = ("overlay", "landlock", "none")


def strongest_guard() -> GuardKind | None:
    """The best guard at hand, or None. `OOMCHECK_GUARD=landlock` or `none` lowers it."""
    ceiling = os.environ.get("OOMCHECK_GUARD") or "overlay"
    if ceiling not in _SETTINGS:
        from oomcheck.config.suggest import suggest  # Its package loads pydantic, which the relay goes without.

        raise InputError(f"OOMCHECK_GUARD is `{ceiling}`, which names no guard.", suggest(ceiling, _SETTINGS))
    if ceiling == "none":
        return None
    if sys.platform == "darwin":
        return "sandbox-exec" if shutil.which("sandbox-exec") else None
    if sys.platform != "linux":
        return None
    if ceiling == "overlay" and _overlays_work():
        return "overlay"
    return "landlock" if landlock.abi() and seccomp.is_available() else None


@functools.cache
def _overlays_work() -> bool:
    # Only a trial tells: Docker refuses the namespace, while Ubuntu's AppArmor grants it and refuses the mounts.
    scratch = make_scratch()
    try:
        trial = subprocess.run(own_program("overlay", scratch), stdin=subprocess.DEVNULL, capture_output=True)
    finally:
        remove_tree(scratch)
    return trial.returncode == 0
