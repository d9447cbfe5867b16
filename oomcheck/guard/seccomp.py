"""A seccomp filter for the system calls that Landlock lets through."""

import errno
import os
import socket

from oomcheck.guard.filters import ALLOW, ERRNO, Argument, install, is_available, rule

__all__ = ["is_available", "restrict"]

_ATTRIBUTE_CALLS = (
    "chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat", "utime", "utimes",
    "futimesat", "utimensat", "setxattr", "lsetxattr", "fsetxattr", "setxattrat", "removexattr", "lremovexattr",
    "fremovexattr", "removexattrat", "file_setattr",
)  # fmt: skip
# With the position of their flags.
_OPENS = {"open": 1, "openat": 2}
_SENDS = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}
_CHATTR_REQUESTS = (0x40086602, 0x401C5820)  # FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR
_MSG_FASTOPEN = 0x20000000
_AF_NETLINK = 16
_SOCKET_TYPE_BITS, _ACCESS_BITS = 0xF, 0x3


def restrict(*, truncation: bool, network: bool, tcp: bool) -> None:
    """From now on, changes of a file's mode, owner, times and attributes succeed and do nothing.

    Each keyword that is false refuses more: truncating by path, all sockets but local and TCP ones, and those too.
    """
    rules: list[bytes] = []
    # A filter cannot read a path, so it cannot spare scratch. An error would stop `shutil.copy` and every file lock.
    for name in _ATTRIBUTE_CALLS:
        rules += rule(name, ERRNO)
    for request in _CHATTR_REQUESTS:
        rules += rule("ioctl", ERRNO, Argument(1, request))
    if not truncation:
        rules += _truncation_rules()
    if not network:
        rules += _network_rules(tcp)
    install(rules)


def _truncation_rules() -> list[bytes]:
    rules = rule("truncate", ERRNO | errno.EACCES) + rule("openat2", ERRNO | errno.ENOSYS)
    # Linux empties a file that is opened for reading with O_TRUNC.
    for name, flags in _OPENS.items():
        rules += rule(name, ERRNO | errno.EACCES, Argument(flags, os.O_TRUNC, os.O_TRUNC | _ACCESS_BITS))
    return rules


def _network_rules(tcp: bool) -> list[bytes]:
    rules: list[bytes] = []
    for family in (socket.AF_UNIX, _AF_NETLINK):
        rules += rule("socket", ALLOW, Argument(0, family))
    stream = Argument(1, socket.SOCK_STREAM, _SOCKET_TYPE_BITS)
    for family in (socket.AF_INET, socket.AF_INET6) if tcp else ():
        for protocol in (0, socket.IPPROTO_TCP):
            rules += rule("socket", ALLOW, Argument(0, family), stream, Argument(2, protocol))
    # TCP Fast Open connects without the `connect` that Landlock checks.
    for name, flags in _SENDS.items():
        rules += rule(name, ERRNO | errno.EOPNOTSUPP, Argument(flags, _MSG_FASTOPEN, _MSG_FASTOPEN))
    return rules + rule("socket", ERRNO | errno.EACCES)
