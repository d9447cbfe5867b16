"""Waits for the Pythons that a script has started and left running, such as one that evaluates each checkpoint."""

import contextlib
import subprocess
import time
from typing import Any

from oomcheck.guesses import doubt
from oomcheck.locations import is_users
from oomcheck.meta.call_sites import caller
from oomcheck.meta.state import current
from oomcheck.patching import wrap
from oomcheck.run.children import joining

_SECONDS_TO_TORCH, _MOST_SECONDS = 2, 60
"""For a program to come to `import torch`, and for one that has to end."""


class Unwaited:
    def __init__(self) -> None:
        """Watches for the rest of this process."""
        self._started: list[tuple[subprocess.Popen[Any], str]] = []
        self._earlier = joining.traced_processes()
        wrap(subprocess.Popen, "__init__", self._start)

    def _start(self, original: Any, program: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        frame = caller()
        original(program, *args, **kwargs)
        if is_users(frame.f_code.co_filename):
            self._started.append((program, f"{frame.f_code.co_filename}:{frame.f_lineno}"))

    def wait(self) -> None:
        """A program with no torch, such as a server for the logs, is left as it is."""
        began = time.monotonic()
        for program, line in self._started:
            while program.poll() is None:
                waited = time.monotonic() - began
                if waited > _SECONDS_TO_TORCH and joining.traced_processes() <= self._earlier:
                    return
                if waited > _MOST_SECONDS:
                    what = f"The program that is started at {line} uses PyTorch, and had not ended with the script."
                    current().guess(doubt(what, "Check it by itself, and leave room for it on the card.", line=line))
                    return
                with contextlib.suppress(subprocess.TimeoutExpired):
                    program.wait(0.1)
