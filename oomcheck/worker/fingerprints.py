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
SHELL_VARIABLES = ("_", "OLDPWD", "SHLVL")
"""Variables that differ from one command to the next, and are only read by code that goes through all of them."""
_stat, _listdir, _readlink = os.stat, os.listdir, os.readlink  # the worker wraps these to see what the job looks at


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def of_text(text: str | None) -> str:
    """The fingerprint of a text. It is hashed, because the environment holds secrets."""
    return ABSENT if text is None else digest(text.encode(errors="surrogateescape"))


def of_status(path: str) -> str:
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return ABSENT
    if not stat.S_ISREG(status.st_mode):
        return "other"
    # `cp -p` and `tar` keep a file's time. A library's ctime is left out, as it differs with each pull of an image.
    return f"{status.st_size}:{status.st_mtime_ns}:{0 if in_library(path) else status.st_ctime_ns}"


def size_of(path: str) -> int:
    try:
        return _stat(path).st_size
    except (OSError, ValueError):
        return 0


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
    if name != EVERY_VARIABLE:
        return of_text(environment.get(name))
    return of_text(repr(sorted(item for item in environment.items() if item[0] not in SHELL_VARIABLES)))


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

EMPTY = of_text("")
"""The listing of a folder that is empty or missing."""
NOTHING: Mapping[str, Any] = {
    **{kind: {} for kind in (*CHECKS, "imports")},
    "sought": [],
    "network": 0.0,
    "whole": True,
}
"""No dependencies. Where they are not `whole`, something may have been read unseen, and the trace is not kept."""


def still_true(dependencies: Mapping[str, Any]) -> bool:
    """Whether nothing that a trace depended on has changed."""
    used_network = dependencies["network"]
    if used_network and not 0 <= time.time() - used_network < NETWORK_LIFETIME_SECONDS:
        return False
    sought = set(dependencies["sought"])
    return all(
        check(name) == value for kind, check in CHECKS.items() for name, value in dependencies[kind].items()
    ) and all(importable(names_in(folder), sought) == names for folder, names in dependencies["imports"].items())


def merge(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The dependencies of two passes. Where they differ the first counts, so that an edit in between is noticed."""
    merged: dict[str, Any] = {kind: {**second[kind], **first[kind]} for kind in (*CHECKS, "imports")}
    for folder in first["imports"].keys() & second["imports"].keys():
        merged["imports"][folder] = sorted({*first["imports"][folder], *second["imports"][folder]})
    sought = sorted({*first["sought"], *second["sought"]})
    merged["status"] = {path: value for path, value in merged["status"].items() if path not in merged["content"]}
    whole = first["whole"] and second["whole"]
    return {**merged, "sought": sought, "network": first["network"] or second["network"], "whole": whole}


def without(dependencies: Mapping[str, Any], scratch: str | None) -> Mapping[str, Any]:
    """Leaves out the paths in a guard's scratch folder, which is gone after the check."""
    if scratch is None:
        return dependencies
    kept = {
        kind: {name: value for name, value in dependencies[kind].items() if not name.startswith(scratch)}
        for kind in (*CHECKS, "imports")
    }
    return {**dependencies, **kept}
