"""Landlock, by which a Linux process gives up writing, connecting and signalling. Follows linux/landlock.h."""

import contextlib
import glob
import os
import stat
import struct
from collections.abc import Iterable

from oomcheck.guard.system import call, forgo_privileges

TRUNCATE_ABI = 3
TCP_ABI = 4
SCOPE_ABI = 6
_REFER_ABI = 2

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_PATH_RULE, _PORT_RULE = 1, 2
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_CONNECT_TCP = 1 << 1
_SCOPE_SIGNALS = 1 << 1

# Devices that hold no data, and the GPU's, which libraries open for writing merely to ask what card there is.
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "nvidia*", "dri", "kfd", "dxg")


def abi() -> int:
    """The version of Landlock that the kernel offers, or 0."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(writable: Iterable[str], ports: Iterable[int] | None) -> None:
    """From now on, this process and its children write only below `writable` and connect only to `ports`.

    `ports=None` leaves TCP alone, as does a kernel older than `TCP_ABI`. From `SCOPE_ABI` on, they signal only
    each other.
    """
    version = abi()
    writing = _WRITE_FILE | _REMOVE_AND_MAKE
    writing |= (_REFER if version >= _REFER_ABI else 0) | (_TRUNCATE if version >= TRUNCATE_ABI else 0)
    connecting = _CONNECT_TCP if ports is not None and version >= TCP_ABI else 0
    handled = struct.pack("QQQ", writing, connecting, _SCOPE_SIGNALS if version >= SCOPE_ABI else 0)
    rules = call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in writable:
            _allow(rules, path, writing)
        devices = [path for pattern in _DEVICES for path in glob.glob(f"/dev/{pattern}")]
        # /dev/stdout leads to the file that takes the output. Where that is a pipe, no rule is taken or needed.
        for path in (*devices, "/proc/self/fd/1", "/proc/self/fd/2", "/proc/self/task"):
            with contextlib.suppress(OSError):
                _allow(rules, path, writing)
        for port in ports if ports is not None and connecting else ():
            call("syscall", _ADD_RULE, rules, _PORT_RULE, struct.pack("QQ", connecting, port), 0)
        forgo_privileges()
        call("syscall", _RESTRICT_SELF, rules, 0)
    finally:
        os.close(rules)


def _allow(rules: int, path: str, rights: int) -> None:
    handle = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISDIR(os.fstat(handle).st_mode):
            rights &= _WRITE_FILE | _TRUNCATE
        call("syscall", _ADD_RULE, rules, _PATH_RULE, struct.pack("=Qi", rights, handle), 0)
    finally:
        os.close(handle)
