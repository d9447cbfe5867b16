"""Which guard this system can give."""

import functools
import os
import re
import shutil
import subprocess
import sys
from typing import Literal

from oomcheck.errors import InputError
from oomcheck.guard import landlock, seccomp
from oomcheck.guard.scratch import make_scratch, remove_tree
from oomcheck.guard.system import own_program
from oomcheck.suggest import suggest

GuardKind = Literal["overlay", "landlock", "seccomp", "mounts", "sandbox-exec"]
ON_LINUX: tuple[GuardKind, ...] = ("overlay", "landlock", "seccomp", "mounts")
"""The strongest first."""
_SETTINGS = (*ON_LINUX, "none")
_HANDS_OVER_FILES = (5, 9)
"""The Linux that brought SECCOMP_IOCTL_NOTIF_ADDFD."""


def strongest_guard() -> GuardKind | None:
    """The best guard at hand, or None. `OOMCHECK_GUARD` names the strongest that may be taken."""
    ceiling = os.environ.get("OOMCHECK_GUARD") or "overlay"
    if ceiling not in _SETTINGS:
        raise InputError(f"OOMCHECK_GUARD is `{ceiling}`, which names no guard.", suggest(ceiling, _SETTINGS))
    if ceiling == "none":
        return None
    if sys.platform == "darwin":
        return "sandbox-exec" if shutil.which("sandbox-exec") else None
    if sys.platform != "linux":
        return None
    return next(filter(_works, ON_LINUX[_SETTINGS.index(ceiling) :]), None)


def _works(kind: GuardKind) -> bool:
    if kind in ("overlay", "mounts"):
        return _overlays_work() if kind == "overlay" else _trial_passes("read_only")
    if kind == "landlock":
        return bool(landlock.abi()) and seccomp.is_available()
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return seccomp.is_available() and release >= _HANDS_OVER_FILES


def why_no_guard() -> str:
    """What is missing where `strongest_guard` gives None."""
    if os.environ.get("OOMCHECK_GUARD") == "none":
        return "OOMCHECK_GUARD is `none`."
    if sys.platform != "linux":
        return "`sandbox-exec` is not on the PATH." if sys.platform == "darwin" else "Use Linux, WSL 2 or macOS."
    return (
        f"Linux {os.uname().release} allows no user namespace here (see the sysctl `user.max_user_namespaces`), and "
        "the guards that need none take seccomp on Linux 5.9 or later, on x86-64 or ARM64."
    )


def _overlays_work() -> bool:
    return _trial_passes("overlay")


@functools.cache
def _trial_passes(module: str) -> bool:
    """Whether the `main` of a guard's module succeeds in a process of its own.

    Only a trial tells: Docker refuses the namespace, while Ubuntu's AppArmor grants it and refuses the mounts.
    """
    scratch = make_scratch()
    try:
        trial = subprocess.run(own_program(module, scratch), stdin=subprocess.DEVNULL, capture_output=True)
    finally:
        remove_tree(scratch)
    return trial.returncode == 0
