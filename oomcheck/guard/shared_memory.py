"""Gives native code a /dev/shm of its own under Landlock, which keeps the real one from being written.

Semaphores and shared memory are files there, beside the data sets that people stage. Landlock cannot tell a new file
from an old one in the same folder, so the supervisor makes the calls of `shm_open` and `sem_open` in the layer.
"""

import errno
import os
import stat

from oomcheck.guard.calls import Call, Done
from oomcheck.guard.layer import WRITING, Layer, Place, failure

_FOLDER = "/dev/shm"


class SharedMemory:
    """A rule for the supervisor. What it leaves to the kernel, Landlock refuses unless it only reads."""

    calls: tuple[str, ...] = ("openat", "linkat", "unlinkat")

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def answer(self, call: Call) -> Done | None:
        try:
            path = call.path
        except OSError:
            return None
        if not path.startswith(f"{_FOLDER}/"):
            return None
        place = self._layer.find(path, follow=call.name == "openat")
        if place.direct or (place.mode and not stat.S_ISREG(place.mode)):
            return None
        if call.name == "openat":
            return self._open(place, call.number(2), call.number(3))
        if os.path.dirname(path) != _FOLDER:
            return None
        if not place.mode:
            raise failure(errno.ENOENT, path)
        if call.name == "unlinkat":
            self._layer.remove(place)
            return Done()
        return self._link(place, call.path_at(2))

    def _open(self, place: Place, flags: int, mode: int) -> Done | None:
        if place.mode and flags & os.O_CREAT and flags & os.O_EXCL:
            raise failure(errno.EEXIST, place.path)
        if not place.mode and not flags & os.O_CREAT:
            raise failure(errno.ENOENT, place.path)
        if not flags & WRITING and not place.written:
            return None
        return Done(os.open(self._layer.for_writing(place, keep=not flags & os.O_TRUNC), flags, mode & 0o777))

    def _link(self, source: Place, path: str) -> Done | None:
        target = self._layer.find(path, follow=False)
        if target.direct:
            return None
        if target.mode:
            raise failure(errno.EEXIST, path)
        os.link(self._layer.for_writing(source, keep=True), self._layer.for_writing(target, keep=False))
        return Done()
