"""A private view of the file system in which only scratch can be written. It needs no more than Linux 3.8 has."""

import errno
import os
import tempfile

from oomcheck.guard.mounts import mounted
from oomcheck.guard.namespaces import BIND, SHARED_MEMORY, mount, unshare
from oomcheck.guard.system import is_below

_READ_ONLY, _REMOUNT = 1, 1 << 5  # linux/mount.h
_LOCKED = 2 | 4 | 8
"""nosuid, nodev and noexec, which a user namespace may not drop. `statvfs` gives them the same bits."""


def enter_read_only(scratch: str, folder: str, *, network: bool) -> list[str]:
    """Makes every mount read-only but for `scratch`, and returns the other folders that can be written.

    `folder` is an empty folder in scratch.
    """
    here = os.getcwd()
    unshare(network)
    mount(scratch, scratch, None, BIND)
    own = _replace_shared_memory(f"{folder}/shm")
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        points = [point for point, is_writable in mounted(table.read()).items() if is_writable]
    for point in (point for point in points if point not in (scratch, *own)):
        try:
            _make_read_only(point)
        except OSError as error:
            is_hidden = error.errno in (errno.ENOENT, errno.EACCES) or any(is_below(point, each) for each in own)
            if not is_hidden:  # else the script cannot reach it either
                raise
    os.chdir(here)
    return own


def _make_read_only(point: str) -> None:
    mount(None, point, None, _REMOUNT | BIND | _READ_ONLY | os.statvfs(point).f_flag & _LOCKED)


def _replace_shared_memory(real: str) -> list[str]:
    """Mounts a new /dev/shm, since semaphores need one that can be written, and returns its path in a list.

    What is staged in the real /dev/shm is linked into the new one.
    """
    if not os.path.isdir(SHARED_MEMORY):
        return []
    folder = os.path.realpath(SHARED_MEMORY)
    os.mkdir(real)
    mount(folder, real, None, BIND)
    _make_read_only(real)
    mount("tmpfs", folder, "tmpfs", 0)
    # The redirect leaves what is in scratch to the kernel, so the links must not lead there.
    staged = tempfile.mkdtemp(prefix=".", dir=folder)
    mount(real, staged, None, BIND)
    for name in os.listdir(staged):
        os.symlink(f"{staged}/{name}", f"{folder}/{name}")
    return [folder]


def main(folder: str) -> None:
    """Fails unless the system allows all that the guard needs."""
    enter_read_only(folder, folder, network=False)
