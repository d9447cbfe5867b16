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


def why_no_guard() -> str:
    """What is missing where `strongest_guard` gives None."""
    if os.environ.get("OOMCHECK_GUARD") == "none":
        return "OOMCHECK_GUARD is `none`."
    if sys.platform != "linux":
        return "`sandbox-exec` is not on the PATH." if sys.platform == "darwin" else "Use Linux, WSL 2 or macOS."
    if landlock.abi():
        return "The Landlock guard needs seccomp on x86-64 or ARM64, and the other guard needs user namespaces."
    return (
        f"Linux {os.uname().release} offers no Landlock here, which needs 5.13 or later, CONFIG_SECURITY_LANDLOCK and "
        "`landlock` in the `lsm=` boot option. The other guard needs 5.12 or later and user namespaces."
    )


@functools.cache
def _overlays_work() -> bool:
    # Only a trial tells: Docker refuses the namespace, while Ubuntu's AppArmor grants it and refuses the mounts.
    scratch = make_scratch()
    try:
        trial = subprocess.run(own_program("overlay", scratch), stdin=subprocess.DEVNULL, capture_output=True)
    finally:
        remove_tree(scratch)
    return trial.returncode == 0
