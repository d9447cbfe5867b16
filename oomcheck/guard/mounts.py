"""Which folders get an overlay."""

import os
import re
from collections.abc import Iterator, Sequence

from oomcheck.guard.system import is_below

# A socket cannot be reached through an overlay, and /run has those that look up users and host names.
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/run")
_WITHOUT_USER_FILES = {"autofs", "binfmt_misc", "cgroup", "cgroup2", "nsfs", "proc", "rpc_pipefs", "squashfs", "sysfs"}
_MANY_FOLDERS = 48


def mounted(mountinfo: str) -> dict[str, bool]:
    """Each mount point in the text of /proc/self/mountinfo, and whether a script could write files there."""
    points = {}
    for line in mountinfo.splitlines():
        fields = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        kind = fields[fields.index("-") + 1]
        points[point] = "rw" in fields[5].split(",") and kind not in _WITHOUT_USER_FILES
    return points


def folders_to_cover(points: dict[str, bool], wanted: Sequence[str], top: str = "/") -> list[str]:
    """The largest writable folders with no mount inside, since an overlay would hide such a mount.

    Among very many siblings, only those that lead to a `wanted` path or that the user may write are taken.
    """

    def descend(folder: str, writable: bool) -> Iterator[str]:
        writable = points.get(folder, writable)
        inner = [point for point in points if point != folder and is_below(point, folder)]
        if not inner:
            if writable and os.path.isdir(folder):
                yield folder
            return
        start = folder.rstrip("/") + "/"
        toward_mounts = {start + point[len(start) :].split("/")[0] for point in inner}
        for child in sorted(toward_mounts.union(_subfolders(folder, wanted) if writable else ())):
            if child not in _SYSTEM_FOLDERS:
                yield from descend(child, writable)

    removable = [point for point in points if is_below(point, "/run/media")]
    return [folder for start in (top, *removable) for folder in descend(start, True)]


def _subfolders(folder: str, wanted: Sequence[str]) -> list[str]:
    """The folders in `folder`. Of very many, only some writable ones and those on the way to a `wanted` path."""
    needed = {
        os.path.join(folder, os.path.relpath(path, folder).split("/")[0])
        for path in wanted
        if is_below(path, folder) and path != folder
    }
    try:
        with os.scandir(folder) as entries:
            found = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        found = []
    if len(found) > _MANY_FOLDERS:
        found = [path for path in found if os.access(path, os.W_OK)][:_MANY_FOLDERS]
    return [*needed, *found]
