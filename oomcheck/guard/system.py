"""Calls into the C library, for what Python's `os` does not offer."""

import ctypes
import functools
import os
import sys

UNWATCHED = -4242
"""As the `dir_fd` of a `stat` or of an `open` for reading, it spares the call a turn through the supervisor.

An absolute path ignores it.
"""
LISTS_FILES = -4243
"""As the folder of a `readlinkat`, it says that the buffer holds the paths of files that were read unwatched."""

_PR_SET_NO_NEW_PRIVS = 38
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | None) -> int:
    """Calls a function of the C library, and raises OSError if it fails."""
    # `syscall` and `prctl` are variadic and read whole words, while ctypes would pass an int as 32 bits.
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc(), function)(*words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")
    return result


def forgo_privileges() -> None:
    """Makes setuid programs powerless from here on, as Landlock and seccomp demand of an ordinary user."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def own_program(module: str, *arguments: str | int | list[str] | None) -> list[str]:
    """The command that calls `main` of a module of this package, out of reach of the user's own modules."""
    boot = (
        f"import sys; sys.path.append({_PACKAGE_PARENT!a}); import oomcheck.guard.{module} as m; m.main(*{arguments!a})"
    )
    return [sys.executable, "-I", "-S", "-c", boot]


def is_below(path: str, folder: str) -> bool:
    """Whether a normalized absolute path is the folder or lies in it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")
