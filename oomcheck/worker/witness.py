"""Notes what a pass looks at by its system calls, whichever library, thread, loader worker or program makes them."""

import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

from oomcheck.guard.calls import Call
from oomcheck.guard.system import LISTS_FILES
from oomcheck.worker.files_read import FilesRead
from oomcheck.worker.fingerprints import NOTHING

_KINDS = {
    **dict.fromkeys(("newfstatat", "statx", "faccessat", "faccessat2", "execveat"), "status"),
    **dict.fromkeys(("linkat", "renameat", "renameat2"), "content"),  # It may be read by its new name.
    "readlinkat": "link",
}


class Witness:
    """Collects a pass's dependencies from its system calls.

    It runs in the supervisor, outside the guard, and so sees the real files and not what the pass wrote over them.
    """

    calls: tuple[str, ...] = ("openat", "mkdirat", "connect", *_KINDS)

    def __init__(self, scratch: str | None) -> None:
        self._files = FilesRead((scratch,) if scratch else ())
        self._scratch = scratch
        self._network = 0.0
        self._blind = False

    def answer(self, call: Call) -> None:
        """Notes what a call looks at, and always lets it go ahead."""
        try:
            self._note(call)
        except PermissionError:  # The process lets nobody read its memory.
            self._blind = True
        except (OSError, OverflowError):  # It has ended, or the kernel is about to reject its arguments too.
            pass

    def report(self, listed_for_imports: Mapping[str, int]) -> dict[str, Any]:
        """The dependencies. Of a folder that was only listed to find modules, `Reads` has the names that matter."""
        found = self._files.report()
        for folder, times in listed_for_imports.items():
            if self._files.times_listed[folder] <= times:
                found["listing"].pop(folder, None)
        return {**NOTHING, **found, "network": self._network, "whole": not self._blind}

    def _note(self, call: Call) -> None:
        if call.name == "connect":
            if any(map(self._is_server, call.addresses())):
                self._network = self._network or time.time()
        elif call.name == "readlinkat" and call.number(0) == LISTS_FILES:
            for path in filter(None, call.texts(2)):
                self._note_file("status", path, call)
        elif not call.path:
            return
        elif kind := _kind(call):
            self._note_file(kind, call.path, call)
        elif not self._scratch and not os.access(call.path, os.F_OK):  # A guarded pass makes no real file.
            self._files.note_made(call.path)

    def _is_server(self, address: str | None) -> bool:
        """Whether data may come from this address. The pass's own sockets are in folders of their own in scratch."""
        if address is None or address.startswith("\0"):
            return True
        return os.access(address, os.F_OK) and not os.path.dirname(address).startswith(f"{self._scratch}/")

    def _note_file(self, kind: str, path: str, call: Call) -> None:
        """Notes a path. If no real file is there, also notes where a link that the pass made in its overlay leads."""
        if not self._files.note(kind, path):
            return
        with contextlib.suppress(OSError):
            handle = os.open(f"/proc/{call.thread}/root{path}", os.O_PATH)
            try:
                self._files.note(kind, os.readlink(f"/proc/self/fd/{handle}"))
            finally:
                os.close(handle)


def _kind(call: Call) -> str | None:
    """What the call can learn of its path, or None if it only makes or writes it."""
    if call.name != "openat":
        return _KINDS.get(call.name)
    flags = call.number(2)
    if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        return None
    if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
        return "status"
    return "listing" if flags & os.O_DIRECTORY or os.access(f"{call.path}/", os.F_OK) else "content"
