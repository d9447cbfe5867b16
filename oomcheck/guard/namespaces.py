"""Gives a process mounts and a network of its own."""

import os
import socket
import struct

from oomcheck.guard.system import call

# From linux/sched.h, linux/mount.h and linux/sockios.h.
_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
BIND, _RECURSIVE, _SLAVE = 1 << 12, 1 << 14, 1 << 19
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1
SHARED_MEMORY = "/dev/shm"


def unshare(network: bool) -> bool:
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
    mount(None, "/", None, _RECURSIVE | _SLAVE)
    if not network:
        import fcntl  # Windows has none.

        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
            fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
    return as_user


def mount(source: str | None, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    texts = [None if text is None else os.fsencode(text) for text in (source, target, kind, options)]
    call("mount", *texts[:3], flags, texts[3])
