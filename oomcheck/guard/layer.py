"""A copy-on-write view of the file system, worked out in Python.

It protects nothing, for the kernel does that. It gives writes a place to go, so that the script lives on. All its state
is on disk, where the script's forks share it: a tree of what was written, and a mark for each path that was deleted.
"""

import contextlib
import errno
import hashlib
import os
import stat
import sys
from collections.abc import Iterable
from io import FileIO

# Bound here, these stay the real functions when those of `os` are replaced.
from os import getcwd, listdir, lstat, mkdir, readlink, rename, rmdir, symlink, unlink, utime
from os import open as open_descriptor
from os.path import normpath
from shutil import copyfileobj
from typing import NamedTuple

from oomcheck.guard.system import UNWATCHED, is_below

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_MOST_LINKS = 40
_KERNEL_FOLDERS = ("/proc", "/sys")


class Place(NamedTuple):
    """What a path leads to."""

    path: str  # as the script sees it: absolute, and without links
    location: str  # where to read it
    mode: int = 0  # 0 if nothing is there, and for a direct place
    written: bool = False  # the layer has it
    hidden: bool = False  # what is really there, and below, was deleted
    direct: bool = False  # it can be written where it is
    diverted: bool = False  # the kernel would not find `location` by the path that was given


def failure(code: int, path: object) -> OSError:
    """The error that the kernel would give."""
    return OSError(code, os.strerror(code), path)


class Layer:
    """Keeps changes in `folder`, except those below the `direct` folders."""

    def __init__(self, folder: str, direct: Iterable[str]) -> None:
        self._upper, self._marks = f"{folder}/written", f"{folder}/deleted"
        self._direct = {*direct, *_KERNEL_FOLDERS}
        self._below_direct = tuple(f"{each}/" for each in self._direct)
        self._root = Place("", "/", stat.S_IFDIR, written=True)
        mkdir(self._upper)
        mkdir(self._marks)

    def as_seen(self, location: str) -> str:
        """The path by which the script knows a location."""
        return location[len(self._upper) :] or "/" if is_below(location, self._upper) else location

    def has_written(self, path: str) -> bool:
        """Whether the layer holds an absolute path. It is a quick look, which follows no link."""
        return bool(_mode(self._upper + path))

    def find(self, path: str, *, follow: bool = True, folder: int | None = None) -> Place:
        """Looks a path up, relative to the open `folder` or the working one. Only its last part may be missing."""
        given = path if path.startswith("/") else f"{getcwd() if folder is None else _path_of(folder)}/{path}"
        seen = self.as_seen(given)
        diverted = seen != given
        if seen.startswith(self._below_direct) and seen == normpath(seen):  # a corpus comes here once for each file
            return Place(seen, seen, direct=True, diverted=diverted)
        names, trail, links = _names(seen), [self._root], 0
        while names:
            name = names.pop()
            if name == "..":
                trail = trail[:-1] or trail
                continue
            place = self._child(trail[-1], name)
            if place.direct and ".." not in names:
                whole = "/".join([place.path, *reversed(names)])
                return Place(whole, whole, direct=True, diverted=diverted)
            if stat.S_ISLNK(place.mode) and (names or follow):
                if (links := links + 1) > _MOST_LINKS:
                    raise failure(errno.ELOOP, path)
                target = self.as_seen(readlink(place.location))
                names += _names(target)
                trail = trail[:1] if target.startswith("/") else trail
            elif names and not stat.S_ISDIR(place.mode):
                raise failure(errno.ENOTDIR if place.mode else errno.ENOENT, path)
            else:
                trail.append(place)
            diverted = diverted or place.location != place.path
        return trail[-1]._replace(diverted=diverted)

    def _child(self, parent: Place, name: str) -> Place:
        """The place of the entry `name` in the folder `parent`."""
        path = f"{parent.path}/{name}"
        if parent.direct or path in self._direct or (parent.path == "/dev" and name != "shm"):
            return Place(path, path, _mode(path), direct=True)
        if not parent.written:
            return Place(path, path, _real_mode(path))
        hidden = parent.hidden or bool(_mode(self._mark(path)))
        new, old = _mode(self._upper + path), 0 if hidden else _real_mode(path)
        # A folder that is in both stays the real one, so that native code can still read from it after `chdir`.
        real = not hidden and (not new or (stat.S_ISDIR(new) and stat.S_ISDIR(old)))
        return Place(path, path if real else self._upper + path, new or old, bool(new), hidden)

    def for_writing(self, place: Place, *, keep: bool) -> str:
        """The location at which to write a place. With `keep`, it starts with what the real file holds."""
        if place.direct or (place.mode and stat.S_IFMT(place.mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)):
            return place.location
        target = self._upper + place.path
        if place.written:
            return target
        _make_folders(os.path.dirname(target))
        if stat.S_ISDIR(place.mode):
            _make_folders(target)
        elif stat.S_ISLNK(place.mode):
            symlink(readlink(place.location), target)
        elif place.mode:
            _copy(place.location, target, keep)
        return target

    def names_in(self, place: Place) -> list[str]:
        """The names in a folder as the script sees it: with what was written, and without what was deleted."""
        names = listdir(place.location)
        if not place.written or place.location == self._upper + place.path:
            return names
        kept = [name for name in names if not _mode(self._mark(f"{place.path}/{name}"))]
        return list(dict.fromkeys(kept + listdir(self._upper + place.path)))

    def remove(self, place: Place) -> None:
        """Deletes a file or an empty folder."""
        if place.written:
            (rmdir if stat.S_ISDIR(place.mode) else unlink)(self._upper + place.path)
        self._hide(place)

    def move(self, source: Place, target: Place) -> None:
        """Renames a file or a folder."""
        if not source.direct and not source.mode:
            raise failure(errno.ENOENT, source.path)
        if source.path == target.path:
            return
        if stat.S_ISDIR(target.mode) and stat.S_ISDIR(source.mode) and self.names_in(target):
            raise failure(errno.ENOTEMPTY, target.path)
        rename_anywhere(self._copy_up_tree(source), self.for_writing(target, keep=False))
        self._hide(source)
        self._hide(target)

    def _copy_up_tree(self, place: Place) -> str:
        """Copies a file or a whole folder into the layer, and returns its location there."""
        location = self.for_writing(place, keep=True)
        if stat.S_ISDIR(place.mode) and not place.direct and not place.hidden:
            for name in self.names_in(place):
                self._copy_up_tree(self._child(place, name))
        return location

    def _hide(self, place: Place) -> None:
        """Marks the real file or folder at a place as deleted, if there is one."""
        if not place.direct and not place.hidden and _mode(place.path):
            _make_folders(os.path.dirname(self._upper + place.path))  # Marks are looked for only in written folders.
            FileIO(self._mark(place.path), "w").close()

    def _mark(self, path: str) -> str:
        return f"{self._marks}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"


def rename_anywhere(source: str, target: str) -> None:
    """Renames, or copies and deletes where only the guard stands in the way.

    An overlay refuses to rename a folder of its lower layer, and the first Landlock refuses any move between folders.
    """
    try:
        rename(source, target)
        return
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    mode = lstat(source).st_mode
    with contextlib.suppress(FileNotFoundError):
        (rmdir if stat.S_ISDIR(mode) else unlink)(target)
    if stat.S_ISDIR(mode):
        mkdir(target)
        for name in listdir(source):
            rename_anywhere(f"{source}/{name}", f"{target}/{name}")
        rmdir(source)
        return
    if stat.S_ISLNK(mode):
        symlink(readlink(source), target)
    else:
        _copy(source, target, keep=True)
    unlink(source)


def _copy(source: str, target: str, keep: bool) -> None:
    status = lstat(source)
    # The source is opened first: once the target exists, the supervisor takes it for the source.
    with (
        FileIO(source if keep else os.devnull) as old,
        FileIO(open_descriptor(target, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(status.st_mode) | 0o600), "w") as new,
    ):
        copyfileobj(old, new)
    utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _make_folders(folder: str) -> None:
    if not _mode(folder):
        _make_folders(os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            mkdir(folder)


def _mode(location: str, folder: int | None = UNWATCHED) -> int:
    try:
        return lstat(location, dir_fd=folder).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _real_mode(path: str) -> int:
    """The mode of a real file, or 0 if it is missing.

    A missing file is looked for again in the supervisor's sight, since no call of the script's will follow for it.
    """
    return _mode(path) or _mode(path, None)


def _names(path: str) -> list[str]:
    """The parts of a path, last first."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl  # Windows has none.

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return readlink(f"/proc/self/fd/{descriptor}")
