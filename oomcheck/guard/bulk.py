"""Reads many files without a turn through the supervisor for each, and tells it of them all at once.

It answers one call at a time, in about the time that a sound's header takes to read, so no second core would help.
"""

import builtins
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from oomcheck.guard.system import LISTS_FILES, UNWATCHED, call


@contextlib.contextmanager
def reading_in_bulk() -> Iterator[None]:
    """Lets `open`, `os.open` and `os.stat` read unwatched inside, and then tells the supervisor of all their paths.

    Any other call, and any write, is still seen as it is made.
    """
    paths: set[str] = set()
    before = real_open, open_descriptor, stat = builtins.open, os.open, os.stat

    def unwatched(real: Any, path: Any, *rest: Any, **options: Any) -> Any:
        if isinstance(path, int) or not (name := os.fsdecode(path)) or options.get("dir_fd") is not None:
            return real(path, *rest, **options)
        paths.add(name := name if name.startswith("/") else f"{os.getcwd()}/{name}")
        return real(name, *rest, **{**options, "dir_fd": UNWATCHED})

    def open_file(file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        is_plain = not rest and set(mode) <= set("rbt")
        return real_open(file, mode, *rest, **{"opener": os.open, **options} if is_plain else options)

    def open_for_header(*rest: Any, **options: Any) -> int:
        descriptor: int = unwatched(open_descriptor, *rest, **options)
        if sys.platform == "linux":  # it would read four pages where a header needs one
            with contextlib.suppress(OSError):
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return descriptor

    builtins.open, os.open = open_file, open_for_header
    os.stat = lambda *rest, **options: unwatched(stat, *rest, **options)
    try:
        yield
    finally:
        builtins.open, os.open, os.stat = before
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # the kernel refuses it, once the supervisor has seen it
                listed = os.fsencode("\0".join(paths))
                call("readlinkat", LISTS_FILES, b"", listed, len(listed))
