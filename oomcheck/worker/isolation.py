"""Runs the passes of one request, each in a guarded fork of the worker."""

import ctypes
import mmap
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from oomcheck import forks
from oomcheck.errors import OomcheckError
from oomcheck.guard import Guard
from oomcheck.worker import preload
from oomcheck.worker.fingerprints import as_outside_the_guard, merge
from oomcheck.worker.reads import Reads

T = TypeVar("T")
Report = Callable[[str, int, int | None], None]

_SECONDS_BETWEEN_REPORTS = 0.2


class WorkerIsolation(forks.Isolation):
    def __init__(
        self, reads: Reads, seconds: float, imported_by_passes: list[str], send: Report, guard: Guard | None
    ) -> None:
        """`imported_by_passes` lasts from one request to the next. It is imported here before the next pass."""
        self._reads, self._send, self._guard = reads, send, guard
        self._deadline = ctypes.c_double.from_buffer(mmap.mmap(-1, 8))  # shared, so that a pass can move it
        self._deadline.value = time.monotonic() + seconds
        self._imported_by_passes = imported_by_passes
        self._imports_ahead = False
        self._modules_at_start: set[str] = set()
        self._pass, self._reported = 0, ("", 0.0)
        self.dependencies: dict[str, Any] = {}
        """All that the passes read."""

    def preload(self, modules: Sequence[str], files: Sequence[str]) -> None:
        self._imports_ahead = not any(self._reads.unnoticed(preload.hides_a_library, file) for file in files)
        if self._imports_ahead:
            preload.import_libraries([*modules, *(name for file in files for name in preload.leading_imports(file))])

    def run(self, work: Callable[[], T]) -> T:
        if self._imports_ahead:
            preload.import_libraries(self._imported_by_passes)
        self._reads.note_modules()
        ours, started = self._reads.unnoticed(forks.children), time.time()
        try:
            result, error, dependencies, imported = forks.in_fork(
                lambda: self._watched(work), lambda: self._deadline.value - time.monotonic()
            )
        finally:
            forks.kill_children(spared=ours)
            if self._guard:
                self._reads.unnoticed(self._guard.reset)
        if self._guard:
            dependencies = self._reads.unnoticed(as_outside_the_guard, dependencies, self._guard.scratch, started)
        self._imported_by_passes[:] = imported
        self.dependencies = merge(self.dependencies, dependencies)
        if error:
            raise error
        return result  # type: ignore[return-value]

    def report(self, stage: str, done: int, total: int | None, *, untimed: bool = False) -> None:
        now, (last_stage, last_time) = time.monotonic(), self._reported
        if os.getpid() == self._pass and (stage != last_stage or now - last_time > _SECONDS_BETWEEN_REPORTS):
            self._deadline.value += now - last_time if untimed and stage == last_stage else 0
            self._reported = stage, now
            self._send(stage, done, total)

    def finish(self, result: object) -> NoReturn:
        forks.finish_fork(self._with_reads(result, None))

    def _watched(self, work: Callable[[], T]) -> tuple[T | None, OomcheckError | None, dict[str, Any], list[str]]:
        self._pass, self._modules_at_start = os.getpid(), set(sys.modules)
        try:
            if self._guard:
                self._reads.unnoticed(self._guard.enter)
            return self._with_reads(work(), None)
        except OomcheckError as error:
            return self._with_reads(None, error)

    def _with_reads(
        self, result: Any, error: OomcheckError | None
    ) -> tuple[Any, OomcheckError | None, dict[str, Any], list[str]]:
        # A library may read, as it is imported, a variable that the job has set.
        modules = self._reads.modules_before_a_variable_was_set or list(sys.modules)
        return result, error, self._reads.report(), [name for name in modules if name not in self._modules_at_start]
