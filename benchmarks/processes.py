"""Runs a command and measures it together with every process that it starts."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[1]
SAMPLE_SECONDS = 0.25
unclaimed_seconds: list[float] = []
"""The processor time of processes that nobody waited for, which the kernel does not count as our children's."""


class CommandFailed(Exception):
    """The command gave no answer, so its time means nothing."""


class Usage(NamedTuple):
    wall: float
    processor: float
    resident_mib: float
    """The largest sum over the process tree. On Linux, pages that a fork shares with its parent count once."""
    output: str


class _Sampler(threading.Thread):
    """The kernel gives the peak of the largest single process only, and no time for one that nobody waited for."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self.root, self.done = psutil.Process(pid), threading.Event()
        self.resident = 0
        self.processor: dict[int, float] = {}

    def run(self) -> None:
        while not self.done.wait(SAMPLE_SECONDS):
            with contextlib.suppress(psutil.Error):
                self.resident = max(self.resident, sum(map(self.read, (self.root, *self.root.children(True)))))

    def read(self, process: psutil.Process) -> int:
        try:
            self.processor[process.pid] = sum(process.cpu_times()[:2])
            return process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
        except psutil.Error:
            return 0


def on_mock(*arguments: str | Path) -> list[str | Path]:
    """The command that runs Python on the mock GPU. The mock is built now, so that this is not timed."""
    command = [ROOT / "tools/mockcuda/run", sys.executable]
    subprocess.run([*command, "-c", ""], check=True)
    return [*command, *arguments]


def measure(
    command: Sequence[str | Path], environment: Mapping[str, str] | None = None, answers: Sequence[int] = (0,)
) -> Usage:
    """`answers` are the exit codes of a run that did its work."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        variables = {**os.environ, **(environment or {})}
        with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=errors) as process:
            sampler = _Sampler(process.pid)
            sampler.start()
            _, status, usage = os.wait4(process.pid, 0)
            wall = time.perf_counter() - started
            process.returncode = os.waitstatus_to_exitcode(status)
        sampler.done.set()
        sampler.join()
        output.seek(0)
        errors.seek(0)
        text = output.read()
        if process.returncode not in answers or not text.strip():
            said = (errors.read().strip() + "\n" + text.strip()[:400]).strip()[-800:]
            raise CommandFailed(f"`{' '.join(map(str, command))}` exited with {process.returncode}:\n{said}")
    largest = usage.ru_maxrss * (1 if psutil.MACOS else 1024)
    processor = max(usage.ru_utime + usage.ru_stime, sum(sampler.processor.values()))
    unclaimed_seconds.append(processor - usage.ru_utime - usage.ru_stime)
    return Usage(wall, processor, max(largest, sampler.resident) / 2**20, text)
