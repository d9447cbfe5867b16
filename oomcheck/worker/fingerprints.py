"""What a trace depended on outside the config, in a form that can be checked again without torch."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from oomcheck.locations import in_library

LARGEST_HASHED = 64 * 2**20
NETWORK_LIFETIME_SECONDS = 24 * 3600
"""What came over the network, such as a hub config, is asked for again after this long."""

ABSENT = "absent"
EVERY_VARIABLE = "="
"""Stands for the environment as a whole. No variable can have this name."""
_stat, _listdir, _readlink = os.stat, os.listdir, os.readlink  # the worker wraps these to see what the job looks at


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def of_text(text: str | None) -> str:
    """Hashed, because the environment holds secrets."""
    return ABSENT if text is None else digest(text.encode(errors="surrogateescape"))


def of_status(path: str) -> str:
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return ABSENT
    return f"{status.st_size}:{status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else "other"


def of_content(path: str) -> str:
    try:
        status = _stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_HASHED:
            return of_status(path)
        with open(path, "rb") as file:
            return digest(file.read())
    except (OSError, ValueError):
        return ABSENT


def of_link(path: str) -> str:
    try:
        return of_text(_readlink(path))
    except (OSError, ValueError):
        return ABSENT


def of_variable(name: str, environment: Mapping[str, str] = os.environ) -> str:
    return of_text(repr(sorted(environment.items())) if name == EVERY_VARIABLE else environment.get(name))


def names_in(folder: str) -> list[str]:
    try:
        return sorted(name for name in _listdir(folder) if name != "__pycache__")
    except (OSError, ValueError):
        return []


def of_listing(folder: str) -> str:
    return of_text("/".join(names_in(folder)))


def importable(names: Collection[str], sought: Collection[str]) -> list[str]:
    """The entries of a folder that importing one of the `sought` modules could find."""
    endings = ("py", "pyc", "so", "pyd")
    return [name for name in names if name in sought or (name.split(".")[0] in sought and name.endswith(endings))]


CHECKS: dict[str, Callable[[str], str]] = {
    "content": of_content,
    "status": of_status,
    "listing": of_listing,
    "link": of_link,
    "environment": of_variable,
}


def still_true(dependencies: Mapping[str, Any]) -> bool:
    used_network = dependencies["network"]
    if used_network and not 0 <= time.time() - used_network < NETWORK_LIFETIME_SECONDS:
        return False
    sought = set(dependencies["sought"])
    return all(
        check(name) == value for kind, check in CHECKS.items() for name, value in dependencies[kind].items()
    ) and all(importable(names_in(folder), sought) == names for folder, names in dependencies["imports"].items())


def merge(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The dependencies of two passes. Where they differ the first counts, so that an edit in between is noticed."""
    if not first:
        return dict(second)
    merged: dict[str, Any] = {kind: {**second[kind], **first[kind]} for kind in (*CHECKS, "imports")}
    for folder in first["imports"].keys() & second["imports"].keys():
        merged["imports"][folder] = sorted({*first["imports"][folder], *second["imports"][folder]})
    sought = sorted({*first["sought"], *second["sought"]})
    return {**merged, "sought": sought, "network": first["network"] or second["network"]}


def as_outside_the_guard(dependencies: Mapping[str, Any], scratch: str, started: float) -> dict[str, Any]:
    """A guarded pass sees its own writes, which are gone afterwards. What counts is the real file.

    One that really changed since the pass began keeps the value that the pass saw, and so makes the trace stale.
    """

    def changed_lately(path: str) -> bool:
        while not os.path.lexists(path) and path != os.path.dirname(path):
            path = os.path.dirname(path)
        return os.lstat(path).st_ctime >= started - 1  # some file systems round to seconds

    real = dict(dependencies)
    for kind in ("content", "status", "listing", "link"):
        seen = {path: value for path, value in dependencies[kind].items() if not path.startswith(scratch)}
        now = {
            path: value if in_library(path) and kind == "status" else CHECKS[kind](path) for path, value in seen.items()
        }
        real[kind] = {
            path: value if value != now[path] and changed_lately(path) else now[path] for path, value in seen.items()
        }
    real["imports"] = {
        folder: names for folder, names in dependencies["imports"].items() if not folder.startswith(scratch)
    }
    return real
