"""Keeps a pass from signalling a process outside the check, and from reaching a service through a Unix socket."""

import contextlib
import errno
import glob
import os
import re
import socket
import subprocess
import sys
from collections.abc import Collection, Sequence
from typing import Any

from oomcheck.guard.calls import Call
from oomcheck.guard.system import is_below

# The C library asks these for the names of users and hosts: nscd, SSSD, nslcd, Winbind and systemd.
_NAME_SERVICES = (
    "/run/nscd", "/var/lib/sss/pipes/nss", "/run/nslcd", "/run/samba/winbindd", "/run/systemd/userdb",
    "/run/systemd/resolve",
)  # fmt: skip


class Family:
    """The processes of a check: all that descend from the `worker`, but for its `helpers`."""

    def __init__(self, worker: int, helpers: Collection[int]) -> None:
        self._worker, self._helpers = worker, helpers

    def is_outside(self, process: int) -> bool:
        """Whether a process, or a thread, exists and does not belong to the check."""
        if (parent := _parent_of(process)) is None:
            return False
        while parent and parent != self._worker:
            process, parent = parent, _parent_of(parent)
        return not parent or process in self._helpers

    def members(self) -> list[int]:
        return [process for process in _processes() if not self.is_outside(process)]


class Signals:
    """The supervisor's rule that refuses signals to outsiders, on kernels whose Landlock cannot scope signals."""

    calls: tuple[str, ...] = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_send_signal")

    def __init__(self, family: Family) -> None:
        self._family = family

    def answer(self, call: Call) -> None:
        target = call.number(0)
        if call.name == "pidfd_send_signal":
            with open(f"/proc/{call.thread}/fdinfo/{target}") as about:
                found = re.search(r"^Pid:\s+(\d+)", about.read(), re.MULTILINE)
            if not found:
                raise OSError(errno.ESRCH, os.strerror(errno.ESRCH))
            target = int(found[1])
        self.check(target or -os.getpgid(call.thread))

    def check(self, target: int) -> None:
        """Raises PermissionError unless the process, or all of the negated group, belongs to the check."""
        if target == -1 or any(map(self._family.is_outside, [target] if target > 0 else _group(-target))):
            raise PermissionError(errno.EPERM, "oomcheck lets the script signal only its own processes")


class Sockets:
    """The supervisor's rule that refuses outsiders' Unix sockets.

    Any socket that can be reached below the `own` folders was made by the pass.
    """

    calls: tuple[str, ...] = ("connect", "sendto", "sendmsg", "sendmmsg")

    def __init__(self, family: Family, own: Sequence[str]) -> None:
        self._family, self._folders = family, (*own, *_NAME_SERVICES)

    def answer(self, call: Call) -> None:
        for address in filter(None, call.addresses()):
            self.check(address, call.thread)

    def check(self, address: str, caller: int) -> None:
        """Raises PermissionError if something outside the check has this path, or this name after a zero."""
        if address.startswith("\0"):
            foreign = (bound := _abstract_sockets(address, caller)) and not bound & self._held()
        else:
            path = os.path.realpath(address)
            foreign = os.path.exists(path) and not any(is_below(path, folder) for folder in self._folders)
        if foreign:
            raise PermissionError(errno.EACCES, "oomcheck lets the script reach a service only with --allow-network")

    def _held(self) -> set[str]:
        """All that the check's processes have open, as /proc/PID/fd shows it."""
        held = set()
        for link in (link for process in self._family.members() for link in glob.glob(f"/proc/{process}/fd/*")):
            with contextlib.suppress(OSError):
                held.add(os.readlink(link))
        return held


def check_in_python(signals: Signals, sockets: Sockets | None) -> None:
    """Applies the rules to Python's own calls in this process and its forks, for where no supervisor can."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.kill", "os.killpg"):
            signals.check(arguments[0] * (1 if event == "os.kill" else -1) or -os.getpgrp())
        elif sockets and event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
            sock, address = arguments
            if sock.family == socket.AF_UNIX and isinstance(address, str | bytes):
                sockets.check(os.fsdecode(address), os.getpid())

    sys.addaudithook(hook)


def _abstract_sockets(address: str, caller: int) -> set[str]:
    """The sockets with this name in the caller's network namespace, as /proc/PID/fd shows them."""
    shown = address.replace("\0", "@")
    with open(f"/proc/{caller}/net/unix", errors="surrogateescape") as table:
        rows = (line.rstrip("\n").split(None, 7) for line in table)
        return {f"socket:[{row[6]}]" for row in rows if row[7:] == [shown]}


def _parent_of(process: int) -> int | None:
    if sys.platform != "linux":
        return next(iter(_ask_ps("-o", "ppid=", "-p", str(process))), None)
    try:
        with open(f"/proc/{process}/stat", "rb") as status:
            return int(status.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def _processes() -> list[int]:
    if sys.platform != "linux":
        return _ask_ps("-A", "-o", "pid=")
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def _group(leader: int) -> list[int]:
    """The processes of the group that `leader` leads."""
    found = []
    for process in _processes():
        with contextlib.suppress(OSError):
            if os.getpgid(process) == leader:
                found.append(process)
    return found


def _ask_ps(*options: str) -> list[int]:
    return [int(word) for word in subprocess.run(["ps", *options], capture_output=True).stdout.split()]
