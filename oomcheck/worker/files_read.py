"""The files that a trace depends on, each as it was when first looked at."""

import os
import tempfile
from collections import Counter
from typing import Any

from oomcheck.locations import PACKAGE, in_library
from oomcheck.worker import fingerprints

KINDS = ("content", "status", "listing", "link")
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_SHARED_MEMORY = "/dev/shm/"
_PROGRAMS = ("/usr/", "/lib/", "/lib64/", "/bin/", "/sbin/")
# Hashing every image of a data set would take as long as reading it, and again at each check.
_MOST_HASHED, _MOST_BYTES_HASHED = 500, fingerprints.LARGEST_HASHED


class FilesRead:
    """The fingerprints of the files read, but for those below `ignored` and the job's own temporary files."""

    def __init__(self, ignored: tuple[str, ...] = ()) -> None:
        self.seen: dict[str, dict[str, str]] = {kind: {} for kind in KINDS}
        self._ignored = (PACKAGE, *(os.path.join(folder, "") for folder in ignored))
        self._temporary = (os.path.join(tempfile.gettempdir(), ""), _SHARED_MEMORY)
        self._made: set[str] = set()
        self._bytes_hashed = self._candidates = 0
        self.times_listed: Counter[str] = Counter()

    def note(self, kind: str, path: str) -> bool:
        """Notes an absolute path, and returns whether that is new and nothing is there."""
        if kind == "listing":
            self.times_listed[path] += 1
        if path in self.seen[kind] or not self._counts(path):
            return False
        if kind == "content" and not self._is_hashed(path):
            return self.note("status", path)
        self.seen[kind][path] = fingerprints.CHECKS[kind](path)
        return self.seen[kind][path] == (fingerprints.EMPTY if kind == "listing" else fingerprints.ABSENT)

    def note_made(self, path: str) -> None:
        if path.startswith(self._temporary):
            self._made.add(path)

    def lasting(self, found: dict[str, Any]) -> dict[str, Any]:
        """The entries whose paths outlive the job."""
        return {path: value for path, value in dict(found).items() if self._counts(path)}

    def report(self) -> dict[str, dict[str, str]]:
        return {kind: self.lasting(found) for kind, found in self.seen.items()}

    def _counts(self, path: str) -> bool:
        folder = f"{path}/"
        if folder.startswith(self._ignored) or "__pycache__" in path or path.endswith(".lock"):
            return False
        if not folder.startswith(self._temporary):
            return not folder.startswith(_NOT_FILES)
        while path and path not in self._made:
            path = path.rpartition("/")[0]
        return not path

    def _is_hashed(self, path: str) -> bool:
        """Whether a file is known by its content and not its status. If so, it is charged to the budget for hashing."""
        if self._candidates > _MOST_HASHED or path.startswith(_PROGRAMS) or in_library(path):
            return False
        if path not in self.seen["status"]:
            self._candidates += 1
        size = fingerprints.size_of(path)
        if fits := self._bytes_hashed + size <= _MOST_BYTES_HASHED:
            self._bytes_hashed += size
        return fits
