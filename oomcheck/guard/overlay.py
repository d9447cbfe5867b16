"""A private view of the file system, in which every write lands in scratch, and a private network."""

import contextlib
import os
import socket
import struct
from collections.abc import Sequence

from oomcheck.guard.mounts import folders_to_cover, mounted
from oomcheck.guard.system import call, is_below

# From linux/sched.h, linux/mount.h, linux/fcntl.h and linux/sockios.h.
_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_BIND, _RECURSIVE, _SLAVE = 1 << 12, 1 << 14, 1 << 19
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1

_SHARED_MEMORY = "/dev/shm"


def enter_overlays(scratch: str, layer: str, wanted: Sequence[str], *, network: bool) -> tuple[list[str], list[str]]:
    """Covers the file system with overlays kept in `layer`, and makes all the rest read-only but for `scratch`.

    Returns the covered folders, and those of them that can be relied on to take a write at the `wanted` paths.
    """
    here = os.getcwd()
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        folders = folders_to_cover(mounted(table.read()), wanted)
    # The kernel cannot copy up what belongs to a user or group that a user namespace does not know.
    foreign = [path for path in wanted if _is_foreign(path)]
    if not _unshare(network):
        foreign = []

    real_scratch = os.open(scratch, os.O_PATH)
    handle = f"/proc/self/fd/{real_scratch}"  # Still leads to the real folder once an overlay covers its path.
    store = os.path.join(handle, os.path.relpath(layer, scratch))
    covered = [folder for index, folder in enumerate(folders) if _cover(folder, f"{store}/{index}", wanted)]
    _mount(handle, scratch, None, _BIND)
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


def _unshare(network: bool) -> bool:
    """Enters new namespaces, and returns whether that took a user namespace."""
    user, group = os.geteuid(), os.getegid()
    spaces = _NEW_MOUNTS | (0 if network else _NEW_NETWORK)
    try:
        call("unshare", spaces)  # Root needs no user namespace, and would lose other users' files in one.
        as_user = False
    except PermissionError:
        call("unshare", spaces | _NEW_USER)
        as_user = True
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    # Our mounts stay here, while those that an automounter makes outside still arrive.
    _mount(None, "/", None, _RECURSIVE | _SLAVE)
    if not network:
        import fcntl  # Windows has none.

        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
            fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
    return as_user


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
            _mount("overlay", folder, "overlay", 0, options)
        finally:
            os.close(lower)
    except OSError:
        return False
    return True


def _cover_shared_memory(store: str) -> list[str]:
    """Covers /dev/shm, where people also keep data sets, with a layer that is in memory as well."""
    if not os.path.isdir(_SHARED_MEMORY):
        return []
    folder = os.path.realpath(_SHARED_MEMORY)
    os.mkdir(store)
    _mount("tmpfs", store, "tmpfs", 0)
    if not _cover(folder, f"{store}/", ()):
        _mount("tmpfs", folder, "tmpfs", 0)
    return [folder]


def _mount(source: str | None, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    texts = [None if text is None else os.fsencode(text) for text in (source, target, kind, options)]
    call("mount", *texts[:3], flags, texts[3])


def _set_read_only(point: str, read_only: bool, flags: int = 0) -> None:
    change = struct.pack("QQQQ", _READ_ONLY if read_only else 0, 0 if read_only else _READ_ONLY, 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_CWD, os.fsencode(point), flags, change, len(change))


def main(folder: str) -> None:
    """Tries an overlay inside an empty folder, and fails unless the system allows all that the guard needs."""
    lower = f"{folder}/lower"
    os.makedirs(f"{lower}/old")
    _unshare(network=False)
    if not _cover(lower, f"{folder}/", ()):
        raise SystemExit("The temporary folder's file system cannot hold an overlay.")
    _set_read_only("/", True, _AT_RECURSIVE)
    _set_read_only(lower, False)
    # Replacing a folder takes a whiteout and an extended attribute, which not every file system has.
    os.rmdir(f"{lower}/old")
    os.mkdir(f"{lower}/old")
