"""A training that the script starts with `multiprocessing.Process`, where the tracer cannot follow it.

Such a process is really started, since most only prepare data. If it turns to the GPU, the next pass runs its target
in the script's own process, as it does for `torch.multiprocessing.spawn`.
"""

import math
import os
import time
from collections import Counter
from multiprocessing import active_children
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from oomcheck.locations import is_users
from oomcheck.meta.call_sites import caller
from oomcheck.meta.state import current
from oomcheck.patching import wrap
from oomcheck.run.children import joining
from oomcheck.tracing.patches.process_group import note_spawn

_SECONDS_BETWEEN_LOOKS = 0.05


class Trainers(NamedTuple):
    """The processes that one line starts."""

    line: str
    at_once: int


class _Ended:
    """Stands for the operating system's process, which `multiprocessing` asks whether it has ended."""

    def __init__(self) -> None:
        self.pid, self.sentinel = os.getpid(), os.open(os.devnull, os.O_RDONLY)

    def poll(self, *_: Any) -> int:
        return 0

    wait = terminate = kill = close = poll


class Processes:
    def __init__(self, in_place: Trainers | None) -> None:
        """Watches for the rest of this process."""
        self._in_place = in_place
        self._lines: WeakKeyDictionary[BaseProcess, str] = WeakKeyDictionary()
        self._running = Counter[str]()
        self.at_once = Counter[str]()
        """By line, the most that were started before any was waited for."""
        wrap(BaseProcess, "start", self._start)
        wrap(BaseProcess, "join", self._join)

    def _start(self, original: Any, process: Any) -> None:
        frame = caller()
        if not is_users(frame.f_code.co_filename):
            original(process)
            return
        line = self._lines[process] = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        rank = self._running[line]
        self._running[line] += 1
        self.at_once |= self._running
        if self._in_place and self._in_place.line == line:
            process._popen = _Ended()
            process._sentinel = process._popen.sentinel
            if rank == current().ranks.own:
                note_spawn(self._in_place.at_once)
                _run(process)
            return
        os.environ[joining.STARTED_AT] = line
        try:
            original(process)
        finally:
            del os.environ[joining.STARTED_AT]

    def _join(self, original: Any, process: Any, timeout: float | None = None) -> None:
        """One that has turned to the GPU is ended, since it may go on to train on the CPU."""
        if (line := self._lines.get(process)) is None:
            original(process, timeout)
            return
        self._running[line] = 0
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while process.is_alive() and time.monotonic() < deadline:
            if (untraced := joining.untraced()) and untraced.line == line:
                process.kill()
            original(process, _SECONDS_BETWEEN_LOOKS)
        original(process, 0)

    def wait_for_all(self) -> None:
        """As Python does before it exits."""
        for process in active_children():
            if process in self._lines and not process.daemon:
                process.join()


def _run(process: BaseProcess) -> None:
    try:
        process.run()
    except SystemExit as end:
        if end.code:
            raise
