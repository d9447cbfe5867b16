"""Waits for the Pythons that a script has started and left running, such as one that evaluates each checkpoint."""

import contextlib
import subprocess
import time
from pathlib import Path
from typing import Any

from oomcheck.guesses import doubt
from oomcheck.meta.call_sites import asking_line
from oomcheck.meta.state import current
from oomcheck.patching import wrap
from oomcheck.run.children import joining

_IDLE_SECONDS = 2
"""A program that has waited so long without PyTorch is taken for a server, as of the logs."""


class Unwaited:
    def __init__(self) -> None:
        """Watches for the rest of this process."""
        self._started: list[tuple[subprocess.Popen[Any], str]] = []
        self._earlier = joining.traced_processes()
        wrap(subprocess.Popen, "__init__", self._start)

    def _start(self, original: Any, program: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        original(program, *args, **kwargs)
        if line := asking_line():
            self._started.append((program, line))

    def wait(self, seconds: float) -> None:
        """Waits until each program ends, is idle or runs out of time. Out of time with PyTorch in use is a doubt."""
        began = time.monotonic()
        for program, line in self._started:
            busy_at = began
            while program.poll() is None:
                now, has_torch = time.monotonic(), bool(joining.traced_processes() - self._earlier)
                busy_at = now if has_torch or _is_busy(program.pid) else busy_at
                if has_torch and now - began > seconds:
                    what = f"The program that is started at {line} uses PyTorch, and had not ended with the script."
                    current().guess(doubt(what, "Check it by itself, and leave room for it on the card.", line=line))
                if now - busy_at > _IDLE_SECONDS or now - began > seconds:
                    break
                with contextlib.suppress(subprocess.TimeoutExpired):
                    program.wait(0.1)


def _is_busy(process: int) -> bool:
    """Whether it runs or reads from disk, as one does that is slow to come to `import torch`. See proc_pid_stat(5)."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] in "RD"
    return False
