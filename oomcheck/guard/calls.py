"""A system call that a pass is waiting in, as the supervisor sees it."""

import ctypes
import functools
import os
import socket
import struct
from os import readlink
from typing import NamedTuple, Protocol

_AT_FDCWD, AT_REMOVEDIR = -100, 0x200
_LONGEST_PATH, _LONGEST_ADDRESS = 4096, 128
_SIZE_OF_MMSGHDR, _MOST_MESSAGES = 64, 1024
OLDER_FORMS = {
    "open": "openat", "stat": "newfstatat", "lstat": "newfstatat", "access": "faccessat", "readlink": "readlinkat",
    "execve": "execveat", "mkdir": "mkdirat", "unlink": "unlinkat", "link": "linkat", "rename": "renameat",
    "rmdir": "unlinkat", "symlink": "symlinkat", "mknod": "mknodat", "creat": "openat",
}  # fmt: skip


class Call:
    """A system call and its arguments. Each of the `OLDER_FORMS` is recast as the newer form, which takes a folder."""

    def __init__(self, name: str, thread: int, arguments: tuple[int, ...]) -> None:
        if name in ("link", "rename"):
            arguments = (_AT_FDCWD, arguments[0], _AT_FDCWD, arguments[1], 0)
        elif name in ("symlink", "symlinkat"):  # the link's own path is made the first, and its text the last
            arguments = (*((_AT_FDCWD, arguments[1]) if name == "symlink" else arguments[1:3]), arguments[0])
        elif name == "creat":
            arguments = (_AT_FDCWD, arguments[0], os.O_CREAT | os.O_WRONLY | os.O_TRUNC, arguments[1])
        elif name == "open":
            arguments = (_AT_FDCWD, *arguments[:3])
        elif name in OLDER_FORMS:
            arguments = (_AT_FDCWD, arguments[0], AT_REMOVEDIR if name == "rmdir" else 0, 0)
        self.name, self.thread, self._arguments = OLDER_FORMS.get(name, name), thread, arguments

    def number(self, position: int) -> int:
        """The argument at `position`, read as a C `int`."""
        return ctypes.c_int(self._arguments[position]).value

    @functools.cached_property
    def path(self) -> str:
        """The first path that the call names."""
        return self.path_at(0)

    def path_at(self, position: int) -> str:
        """The absolute path that a folder at this position and the name after it give, or "" for no name."""
        name = self.text(position + 1)
        return name and self._absolute(name, self.number(position))

    def text(self, position: int) -> str:
        """The argument at `position`, read as a C string, or "" for a null pointer."""
        address = self._arguments[position]
        return os.fsdecode(self._read(address, _LONGEST_PATH).partition(b"\0")[0]) if address else ""

    def texts(self, position: int) -> list[str]:
        """The C strings in the buffer at `position`, whose size is the next argument."""
        return os.fsdecode(self._read(self._arguments[position], self.number(position + 1))).split("\0")

    def addresses(self) -> list[str | None]:
        """Whom a socket call reaches: a Unix socket's path, its abstract name after a zero, or None for a host."""
        if self.name in ("connect", "sendto"):
            position = 1 if self.name == "connect" else 4
            places = [(self._arguments[position], self.number(position + 1))]
        else:
            count = min(self.number(2), _MOST_MESSAGES) if self.name == "sendmmsg" else 1
            headers = (self._read(self._arguments[1] + index * _SIZE_OF_MMSGHDR, 12) for index in range(count))
            places = [struct.unpack("Qi", header) for header in headers]
        found: list[str | None] = []
        for address in (self._read(at, min(size, _LONGEST_ADDRESS)) for at, size in places if at and size > 2):
            family, name = struct.unpack_from("H", address)[0], os.fsdecode(address[2:])
            if family == socket.AF_UNIX:
                found.append(name if name[0] == "\0" else self._absolute(name.partition("\0")[0], _AT_FDCWD))
            elif family in (socket.AF_INET, socket.AF_INET6):
                found.append(None)
        return found

    def _absolute(self, name: str, folder: int) -> str:
        if not name.startswith("/"):
            start = readlink(f"/proc/{self.thread}/{'cwd' if folder == _AT_FDCWD else f'fd/{folder}'}")
            name = f"{start.rstrip('/')}/{name}"
        return name if ".." in name else os.path.normpath(name)  # After a link, `..` is not the folder before it.

    def _read(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)


class Done(NamedTuple):
    """The supervisor has made the call itself. `descriptor` is a file to hand over as its result."""

    descriptor: int | None = None
    path: str = ""
    """That file, after all links."""


class Rule(Protocol):
    """Decides the system calls that it names."""

    calls: tuple[str, ...]

    def answer(self, call: Call) -> Done | None:
        """Decides a call: `Done` says that it was made here, None lets the kernel go on, and an OSError fails it."""
