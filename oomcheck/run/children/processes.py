"""A training that the script starts with `multiprocessing.Process`, where the tracer cannot follow it.

Such a process is really started, since most only prepare data. If it turns to the GPU, the next pass runs its target
in the script's own process, as it does for `torch.multiprocessing.spawn`.
"""

import itertools
import math
import os
import time
from collections import Counter, defaultdict
from multiprocessing import active_children
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from oomcheck.guesses import doubt
from oomcheck.meta.call_sites import asking_line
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
        self._places: WeakKeyDictionary[BaseProcess, tuple[str, int]] = WeakKeyDictionary()
        """The line that started each, and its rank among those of that line."""
        self._taken: dict[str, set[int]] = defaultdict(set)
        self.at_once = Counter[str]()
        """By line, the most that had been started and not yet waited for."""
        wrap(BaseProcess, "start", self._start)
        wrap(BaseProcess, "join", self._join)

    def _start(self, original: Any, process: Any) -> None:
        if not (line := asking_line()):
            original(process)
            return
        rank = next(each for each in itertools.count() if each not in self._taken[line])
        self._places[process], self.at_once[line] = (line, rank), max(self.at_once[line], rank + 1)
        self._taken[line].add(rank)
        if self._in_place and self._in_place.line == line:
            process._popen = _Ended()
            process._sentinel = process._popen.sentinel
            if rank == current().ranks.own:
                note_spawn(self._in_place.at_once)
                _run(process)
            return
        os.environ[joining.STARTED_AT] = line
        try:
            # A fork inherits this, and so runs its loops and draws at full speed, as a loader's worker does.
            with current().making_batches():
                original(process)
        finally:
            del os.environ[joining.STARTED_AT]

    def _join(self, original: Any, process: Any, timeout: float | None = None) -> None:
        """Waits for a process. One that has turned to the GPU is killed, since it may go on to train on the CPU."""
        if process not in self._places:
            original(process, timeout)
            return
        line, rank = self._places[process]
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while process.is_alive() and time.monotonic() < deadline:
            if (untraced := joining.untraced()) and untraced.line == line:
                process.kill()
            original(process, _SECONDS_BETWEEN_LOOKS)
        original(process, 0)
        if not process.is_alive():
            del self._places[process]
            self._taken[line].remove(rank)

    def wait_for_all(self, seconds: float) -> None:
        """Waits for the script's processes, as Python does before it exits. One that outlasts `seconds` is a doubt."""
        deadline = time.monotonic() + seconds
        for process in (each for each in active_children() if each in self._places and not each.daemon):
            line = self._places[process][0]
            process.join(deadline - time.monotonic())
            if process.is_alive():
                what = f"The process that is started at {line} had not ended with the script, and may yet use the GPU."
                current().guess(doubt(what, "End it before the script ends, or make it a daemon.", line=line))


def _run(process: BaseProcess) -> None:
    try:
        process.run()
    except SystemExit as end:
        if end.code:
            raise
