"""Makes the writes of native code and of other programs in the layer, where there is no overlay to take them.

So a shell script can make its folders and logs, and loader workers their semaphores in /dev/shm, beside the data sets
that people stage there. A write that is not made here is refused, and never left to the kernel.
"""

import errno
import os
import stat

from oomcheck.guard.calls import AT_REMOVEDIR, Call, Done
from oomcheck.guard.layer import WRITING, Layer, Place, failure

_SECOND_PATH = {"linkat": 2, "renameat": 2, "renameat2": 2}
_DEVICES = ("/dev/", "/proc/", "/sys/")


class Writes:
    """The supervisor's rule that makes each write in the layer, or refuses it."""

    calls: tuple[str, ...] = ("openat", "mkdirat", "unlinkat", "symlinkat", "mknodat", *_SECOND_PATH)

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def answer(self, call: Call) -> Done | None:
        if call.name == "openat":
            return self._open(call, call.number(2))
        if not call.path:  # the kernel rejects it, or it names an open file
            return None
        place = self._find(call.path, follow=False)
        if call.name in _SECOND_PATH:
            target = self._find(call.path_at(_SECOND_PATH[call.name]), follow=False)
            return None if place.direct and target.direct else self._rename_or_link(call.name, place, target)
        if place.direct:
            return None
        if call.name == "unlinkat":
            return self._remove(place, is_folder=bool(call.number(2) & AT_REMOVEDIR))
        if call.name == "mknodat":
            raise failure(errno.EACCES, call.path)
        if call.name == "symlinkat":
            if place.mode:
                raise failure(errno.EEXIST, call.path)
            os.symlink(call.text(2), self._layer.for_writing(place, keep=False))
            return Done()
        # After EEXIST, `mkdir -p` would look for the folder with calls that do not see the layer.
        if place.mode and not (stat.S_ISDIR(place.mode) and place.diverted):
            raise failure(errno.EEXIST, call.path)
        os.makedirs(self._layer.for_writing(place, keep=True), exist_ok=True)
        return Done()

    def _find(self, path: str, *, follow: bool) -> Place:
        """Looks a path up, following the links in scratch too.

        With no Landlock, the kernel would write where such a link leads out of scratch.
        """
        place = self._layer.find(path, follow=follow)
        if not place.direct or place.path.startswith(_DEVICES):
            return place
        folder, name = os.path.split(place.path)
        real = os.path.realpath(place.path) if follow else os.path.join(os.path.realpath(folder), name)
        return self._layer.find(real, follow=follow)

    def _open(self, call: Call, flags: int) -> Done | None:
        """Opens a file in the layer for the caller, or returns None where the kernel can open it as it is."""
        if not flags & WRITING:
            try:
                if not self._layer.has_written(call.path):
                    return None
            except OSError:  # the path cannot be read, which the kernel is about to find too
                return None
        place = self._find(call.path, follow=not flags & os.O_NOFOLLOW)
        if place.direct:  # the supervisor's own /proc/self and /dev/stdout are not the caller's
            return None
        if place.mode and flags & os.O_CREAT and flags & os.O_EXCL:
            raise failure(errno.EEXIST, place.path)
        if not (place.mode or flags & os.O_CREAT):
            raise failure(errno.ENOENT, place.path)
        if not flags & WRITING:
            return Done(os.open(place.location, flags & ~os.O_PATH), place.path) if place.diverted else None
        if place.mode and not stat.S_ISREG(place.mode):  # a pipe or a device, which has no copy
            raise failure(errno.EISDIR if stat.S_ISDIR(place.mode) else errno.EACCES, place.path)
        location = self._layer.for_writing(place, keep=not flags & os.O_TRUNC)
        return Done(os.open(location, flags, call.number(3) & 0o777), place.path)

    def _remove(self, place: Place, *, is_folder: bool) -> Done:
        if not place.mode:
            raise failure(errno.ENOENT, place.path)
        if is_folder != stat.S_ISDIR(place.mode):
            raise failure(errno.ENOTDIR if is_folder else errno.EISDIR, place.path)
        if is_folder and self._layer.names_in(place):
            raise failure(errno.ENOTEMPTY, place.path)
        self._layer.remove(place)
        return Done()

    def _rename_or_link(self, name: str, source: Place, target: Place) -> Done:
        if name != "linkat":
            self._layer.move(source, target)
        elif target.mode:
            raise failure(errno.EEXIST, target.path)
        else:
            os.link(self._layer.for_writing(source, keep=True), self._layer.for_writing(target, keep=False))
        return Done()
