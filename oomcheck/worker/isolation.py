"""Runs the passes of one request, each in a guarded fork of the worker."""

import contextlib
import ctypes
import mmap
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from oomcheck import forks, releases
from oomcheck.errors import OomcheckError
from oomcheck.guard import Guard, Supervisor
from oomcheck.worker import preload
from oomcheck.worker.fingerprints import NOTHING, merge, without
from oomcheck.worker.reads import Reads
from oomcheck.worker.witness import Witness

T = TypeVar("T")
Report = Callable[[str, int, int | None], None]

_SECONDS_BETWEEN_REPORTS = 0.2


class _Outcome(NamedTuple):
    result: Any
    error: OomcheckError | None
    dependencies: dict[str, Any]
    imported: list[str]
    listed_for_imports: dict[str, int] | None
    """How often each folder was listed to find modules, or None if the pass had no witness."""
    old_libraries: dict[str, str]


class WorkerIsolation(forks.Isolation):
    def __init__(
        self,
        reads: Reads,
        seconds: float,
        imported_by_passes: list[str],
        send: Report,
        guard: Guard | None,
        supervisor: Supervisor,
        *,
        witnessed: bool,
    ) -> None:
        """`imported_by_passes` lasts from one request to the next. It is imported here before the next pass.

        Unless passes are `witnessed`, which costs time, `dependencies` holds only what their own Python read.
        """
        self._reads, self._send, self._guard, self._supervisor = reads, send, guard, supervisor
        self.witnessed = witnessed
        """Whether passes get a witness. It turns false if the system allows none."""
        self._deadline = ctypes.c_double.from_buffer(mmap.mmap(-1, 8))  # shared, so that a pass can move it
        self._deadline.value = time.monotonic() + seconds
        self._imported_by_passes = imported_by_passes
        self._imports_ahead = False
        self._modules_at_start: set[str] = set()
        self._pass, self._reported = 0, ("", 0.0)
        self.dependencies: dict[str, Any] = dict(NOTHING)
        """All that the passes read."""
        self.old_libraries: dict[str, str] = {}

    def preload(self, modules: Sequence[str], files: Sequence[str]) -> None:
        """Imports the large libraries that the job needs, unless a module of the user's has an installed one's name."""
        self._imports_ahead = not any(self._reads.unnoticed(preload.hides_a_library, file) for file in files)
        if self._imports_ahead:
            preload.import_libraries([*modules, *(name for file in files for name in preload.leading_imports(file))])

    def run(self, work: Callable[[], T]) -> T:
        """Runs one pass in a fork, adds what it read to `dependencies`, and returns its result or raises its error."""
        if self._imports_ahead:
            preload.import_libraries(self._imported_by_passes)
        self._reads.note_modules()
        ours = self._reads.unnoticed(forks.children)
        scratch = self._guard.scratch if self._guard else None
        self._supervisor.witness = witness = self._reads.unnoticed(Witness, scratch) if self.witnessed else None
        try:
            done = forks.in_fork(lambda: self._watched(work), lambda: self._deadline.value - time.monotonic())
        finally:
            self._supervisor.witness = None
            self._reads.unnoticed(forks.kill_children, ours)
            if self._guard:
                self._reads.unnoticed(self._guard.reset)
        self.old_libraries |= done.old_libraries
        self._imported_by_passes[:] = done.imported
        self.dependencies = merge(self.dependencies, without(done.dependencies, scratch))
        if witness and done.listed_for_imports is not None:
            self.dependencies = merge(self.dependencies, witness.report(done.listed_for_imports))
        else:
            self.witnessed = False
        if done.error:
            raise done.error
        return cast(T, done.result)

    def report(self, stage: str, done: int, total: int | None, *, untimed: bool = False) -> None:
        """Sends a pass's progress now and then. With `untimed`, the stage's time does not count against the limit."""
        now, (last_stage, last_time) = time.monotonic(), self._reported
        if os.getpid() == self._pass and (stage != last_stage or now - last_time > _SECONDS_BETWEEN_REPORTS):
            if untimed and stage == last_stage:
                self._deadline.value += now - last_time
            self._reported = stage, now
            self._send(stage, done, total)

    def finish(self, result: object) -> NoReturn:
        forks.finish_fork(self._with_reads(result, None))

    def _watched(self, work: Callable[[], object]) -> _Outcome:
        self._pass, self._modules_at_start = os.getpid(), set(sys.modules)
        self._reads.begin_pass()
        try:
            if self._guard:
                self.redirect = self._reads.unnoticed(self._guard.enter)
            elif self.witnessed:
                with contextlib.suppress(OSError):
                    self._supervisor.enter()
            if self.witnessed and self._supervisor.attends:
                self._reads.leave_files_to_a_witness()
            return self._with_reads(work(), None)
        except OomcheckError as error:
            return self._with_reads(None, error)
        except Exception as error:
            return self._with_reads(None, forks.ForkDied(forks.frames_of(error), raised=forks.describe(error)))

    def _with_reads(self, result: Any, error: OomcheckError | None) -> _Outcome:
        # A library may read, as it is imported, a variable that the job has set.
        modules = self._reads.modules_before_a_variable_was_set or list(sys.modules)
        imported = [name for name in modules if name not in self._modules_at_start]
        listed = dict(self._reads.listed_for_imports) if self._supervisor.attends else None
        return _Outcome(result, error, self._reads.report(), imported, listed, releases.too_old())
