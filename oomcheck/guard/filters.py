"""Builds and installs seccomp filters, and knows the numbers of system calls.

The numbers are from the kernel's linux/seccomp.h, linux/audit.h, asm/unistd_64.h and asm-generic/unistd.h.
"""

import ctypes
import errno
import platform
import struct
import sys
from collections.abc import Iterable
from typing import NamedTuple

from oomcheck.guard.system import call, forgo_privileges

ALLOW, ERRNO, ASK = 0x7FFF0000, 0x00050000, 0x7FC00000

_ARCHES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# On x86-64 and on ARM64, which lacks the older forms.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "access": (21, None), "chmod": (90, None), "chown": (92, None), "connect": (42, 203), "execve": (59, 221),
    "execveat": (322, 281), "faccessat": (269, 48), "faccessat2": (439, 439), "fchmod": (91, 52),
    "fchmodat": (268, 53), "fchmodat2": (452, 452), "fchown": (93, 55), "fchownat": (260, 54),
    "file_setattr": (469, 469), "fremovexattr": (199, 16), "fsetxattr": (190, 7), "futimesat": (261, None),
    "io_uring_setup": (425, 425), "ioctl": (16, 29), "kill": (62, 129), "lchown": (94, None), "link": (86, None),
    "linkat": (265, 37), "lremovexattr": (198, 15), "lsetxattr": (189, 6), "lstat": (6, None), "mkdir": (83, None),
    "mkdirat": (258, 34), "newfstatat": (262, 79), "open": (2, None), "openat": (257, 56), "openat2": (437, 437),
    "pidfd_send_signal": (424, 424), "readlink": (89, None), "readlinkat": (267, 78), "removexattr": (197, 14),
    "removexattrat": (466, 466), "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240), "seccomp": (317, 277), "sendmmsg": (307, 269),
    "sendmsg": (46, 211), "sendto": (44, 206), "setxattr": (188, 5), "setxattrat": (463, 463), "socket": (41, 198),
    "stat": (4, None), "statx": (332, 291), "tgkill": (234, 131), "tkill": (200, 130), "truncate": (76, 45),
    "unlink": (87, None), "unlinkat": (263, 35), "utime": (132, None), "utimensat": (280, 88), "utimes": (235, None),
    "creat": (85, None), "mknod": (133, None), "mknodat": (259, 33), "rmdir": (84, None), "symlink": (88, None),
    "symlinkat": (266, 36),
}  # fmt: skip
_MACHINE = platform.machine()
NUMBERS = {name: number for name, both in _NUMBERS.items() if (number := both[_MACHINE == "aarch64"]) is not None}
"""The calls that this machine has."""

_ALL_BITS = 0xFFFFFFFF
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16
_PR_GET_SECCOMP, _SET_MODE_FILTER = 21, 1


class Argument(NamedTuple):
    """Holds when the lower half of the argument at `position`, or the `upper`, cut to `mask`, equals `value`."""

    position: int
    value: int
    mask: int = _ALL_BITS
    upper: bool = False


def is_available() -> bool:
    """Whether the kernel has seccomp, and this machine's system calls are known here."""
    if sys.platform != "linux" or _MACHINE not in _ARCHES or sys.maxsize < 2**32:
        return False
    try:
        call("prctl", _PR_GET_SECCOMP, 0, 0, 0, 0)
    except OSError:
        return False
    return True


def rule(name: str, answer: int, *arguments: Argument) -> list[bytes]:
    """Steps that give `answer` to a call with these arguments, and go on to the next rule otherwise."""
    if name not in NUMBERS:
        return []
    tests = [(_NUMBER_AT, _ALL_BITS, NUMBERS[name])]
    tests += [
        (_ARGUMENTS_AT + 8 * each.position + (4 if each.upper else 0), each.mask, each.value) for each in arguments
    ]
    steps = [_step(_RETURN, answer)]
    for offset, mask, value in reversed(tests):
        jump = _step(_JUMP_IF_EQUAL, value & _ALL_BITS, 0, len(steps))
        steps = [_step(_LOAD, offset), _step(_AND, mask), jump, *steps]
    return steps


def install(rules: Iterable[bytes], flags: int = 0) -> int:
    """Filters the calls of this thread and its descendants for good. Returns the result of the `seccomp` call."""
    program = [
        _step(_LOAD, _ARCH_AT),
        _step(_JUMP_IF_EQUAL, _ARCHES[_MACHINE], 1),
        _step(_RETURN, ERRNO | errno.ENOSYS),
        # What goes through a ring passes no filter. Its users fall back on plain calls.
        *rule("io_uring_setup", ERRNO | errno.ENOSYS),
        *rules,
        _step(_RETURN, ALLOW),
    ]
    buffer = ctypes.create_string_buffer(b"".join(program))
    forgo_privileges()
    described = struct.pack("HP", len(program), ctypes.addressof(buffer))
    return call("syscall", NUMBERS["seccomp"], _SET_MODE_FILTER, flags, described)


def _step(operation: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, operand)
