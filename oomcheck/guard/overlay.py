"""A private view of the file system, in which every write lands in scratch, and a private network."""

import contextlib
import os
import struct
from collections.abc import Sequence

from oomcheck.guard.mounts import folders_to_cover, mounted
from oomcheck.guard.namespaces import BIND, SHARED_MEMORY, mount, unshare
from oomcheck.guard.system import call, is_below

# From linux/mount.h and linux/fcntl.h.
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1


def enter_overlays(scratch: str, layer: str, wanted: Sequence[str], *, network: bool) -> tuple[list[str], list[str]]:
    """Covers the file system with overlays kept in `layer`, and makes all the rest read-only but for `scratch`.

    Returns the covered folders, and those of them that can be relied on to take a write at the `wanted` paths.
    """
    here = os.getcwd()
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        folders = folders_to_cover(mounted(table.read()), wanted)
    # The kernel cannot copy up what belongs to a user or group that a user namespace does not know.
    foreign = [path for path in wanted if _is_foreign(path)]
    if not unshare(network):
        foreign = []

    real_scratch = os.open(scratch, os.O_PATH)
    handle = f"/proc/self/fd/{real_scratch}"  # Still leads to the real folder once an overlay covers its path.
    store = os.path.join(handle, os.path.relpath(layer, scratch))
    covered = [folder for index, folder in enumerate(folders) if _cover(folder, f"{store}/{index}", wanted)]
    mount(handle, scratch, None, BIND)
    os.close(real_scratch)
    covered += _cover_shared_memory(f"{layer}/shm")

    _set_read_only("/", True, _AT_RECURSIVE)
    for folder in (scratch, *covered):
        _set_read_only(folder, False)
    with contextlib.suppress(OSError):
        _set_read_only("/proc", False)
    os.chdir(here)  # The working folder is still the one beneath the overlay.
    return covered, [folder for folder in covered if not any(is_below(path, folder) for path in foreign)]


def _is_foreign(path: str) -> bool:
    status = os.stat(path)
    return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())


def _cover(folder: str, store: str, wanted: Sequence[str]) -> bool:
    """Mounts an overlay on a folder, and returns whether its file system took one."""
    upper, work = f"{store}u", f"{store}w"
    try:
        os.mkdir(work)
        os.mkdir(upper)
        # Made beforehand, the way to a wanted folder needs no copying up, whoever owns it.
        for path in wanted:
            if is_below(path, folder):
                os.makedirs(upper + path[len(folder) :], exist_ok=True)
        lower = os.open(folder, os.O_PATH)  # By handle, since a comma or colon in a path would split the options.
        try:
            # Without `volatile`, the end of a pass would wait for the whole disk to be synced.
            options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work},userxattr,volatile"
            mount("overlay", folder, "overlay", 0, options)
        finally:
            os.close(lower)
    except OSError:
        return False
    return True


def _cover_shared_memory(store: str) -> list[str]:
    """Covers /dev/shm, where people also keep data sets, with a layer that is in memory as well."""
    if not os.path.isdir(SHARED_MEMORY):
        return []
    folder = os.path.realpath(SHARED_MEMORY)
    os.mkdir(store)
    mount("tmpfs", store, "tmpfs", 0)
    if not _cover(folder, f"{store}/", ()):
        mount("tmpfs", folder, "tmpfs", 0)
    return [folder]


def _set_read_only(point: str, read_only: bool, flags: int = 0) -> None:
    change = struct.pack("QQQQ", _READ_ONLY if read_only else 0, 0 if read_only else _READ_ONLY, 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_CWD, os.fsencode(point), flags, change, len(change))


def main(folder: str) -> None:
    """Tries an overlay inside an empty folder, and fails unless the system allows all that the guard needs."""
    lower = f"{folder}/lower"
    os.makedirs(f"{lower}/old")
    unshare(network=False)
    if not _cover(lower, f"{folder}/", ()):
        raise SystemExit("The temporary folder's file system cannot hold an overlay.")
    _set_read_only("/", True, _AT_RECURSIVE)
    _set_read_only(lower, False)
    # Replacing a folder takes a whiteout and an extended attribute, which not every file system has.
    os.rmdir(f"{lower}/old")
    os.mkdir(f"{lower}/old")
