"""Runs the passes of one request, each in a fork of the worker."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from oomcheck import forks
from oomcheck.errors import OomcheckError
from oomcheck.worker import preload
from oomcheck.worker.fingerprints import merge
from oomcheck.worker.reads import Reads

T = TypeVar("T")


class WorkerIsolation(forks.Isolation):
    def __init__(self, reads: Reads, seconds: float, imported_by_passes: list[str]) -> None:
        """`imported_by_passes` lasts from one request to the next. It is imported here before the next pass."""
        self._reads, self._deadline = reads, time.monotonic() + seconds
        self._imported_by_passes = imported_by_passes
        self._imports_ahead = False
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
        ours = forks.children()
        try:
            result, error, dependencies, imported = forks.in_fork(
                lambda: self._watched(work), self._deadline - time.monotonic()
            )
        finally:
            forks.kill_children(spared=ours)
        self._imported_by_passes[:] = imported
        self.dependencies = merge(self.dependencies, dependencies)
        if error:
            raise error
        return result  # type: ignore[return-value]

    def _watched(self, work: Callable[[], T]) -> tuple[T | None, OomcheckError | None, dict[str, Any], list[str]]:
        before, result, failure = set(sys.modules), None, None
        try:
            result = work()
        except OomcheckError as error:
            failure = error
        # A library may read, as it is imported, a variable that the job has set.
        modules = self._reads.modules_before_a_variable_was_set or list(sys.modules)
        return result, failure, self._reads.report(), [name for name in modules if name not in before]
