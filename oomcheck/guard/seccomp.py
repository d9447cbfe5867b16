"""A seccomp filter for the system calls that Landlock lets through.

The numbers are from the kernel's linux/seccomp.h, linux/audit.h, asm/unistd_64.h and asm-generic/unistd.h.
"""

import ctypes
import errno
import os
import socket
import struct
import sys
from typing import NamedTuple

from oomcheck.guard.system import call, forgo_privileges


class _Machine(NamedTuple):
    audit_arch: int
    attribute_calls: tuple[int, ...]  # chmod, chown, utime, setxattr and removexattr, in all their forms
    opens: dict[int, int]  # each call that opens a path, with the position of its flags
    sends: dict[int, int]  # likewise for sendto, sendmsg and sendmmsg
    truncate: int
    socket: int
    ioctl: int


_MACHINES = {
    "x86_64": _Machine(
        audit_arch=0xC000003E,
        attribute_calls=(90, 91, 268, 92, 93, 94, 260, 132, 235, 261, 280, 188, 189, 190, 197, 198, 199),
        opens={2: 1, 257: 2},
        sends={44: 3, 46: 2, 307: 3},
        truncate=76,
        socket=41,
        ioctl=16,
    ),
    "aarch64": _Machine(
        audit_arch=0xC00000B7,
        attribute_calls=(52, 53, 54, 55, 88, 5, 6, 7, 14, 15, 16),
        opens={56: 2},
        sends={206: 3, 211: 2, 269: 3},
        truncate=45,
        socket=198,
        ioctl=29,
    ),
}
# Calls from 424 on have one number on all machines: fchmodat2, setxattrat, removexattrat and file_setattr.
_NEW_ATTRIBUTE_CALLS = (452, 463, 466, 469)
_IO_URING_SETUP, _OPENAT2 = 425, 437
_CHATTR_REQUESTS = (0x40086602, 0x401C5820)  # FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR
_MSG_FASTOPEN = 0x20000000
_AF_NETLINK = 16
_SOCKET_TYPE_BITS, _ACCESS_BITS, _ALL_BITS = 0xF, 0x3, 0xFFFFFFFF

_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16
_PR_GET_SECCOMP, _PR_SET_SECCOMP, _FILTER_MODE = 21, 22, 2


class _Argument(NamedTuple):
    """Holds when the argument at `position`, cut to `mask`, equals `value`."""

    position: int
    value: int
    mask: int = _ALL_BITS


def is_available() -> bool:
    """Whether the kernel has seccomp, and this machine's system calls are known here."""
    try:
        call("prctl", _PR_GET_SECCOMP, 0, 0, 0, 0)
    except OSError:
        return False
    return os.uname().machine in _MACHINES and sys.maxsize > 2**32


def restrict(*, truncation: bool, network: bool, tcp: bool) -> None:
    """From now on, changes of a file's mode, owner, times and attributes succeed and do nothing.

    Each keyword that is false refuses more: truncating by path, all sockets but local and TCP ones, and those too.
    """
    machine = _MACHINES[os.uname().machine]
    program = [
        _step(_LOAD, _ARCH_AT),
        _step(_JUMP_IF_EQUAL, machine.audit_arch, 1),
        _step(_RETURN, _ERRNO | errno.ENOSYS),
    ]
    # A filter cannot read a path, so it cannot spare scratch. An error would stop `shutil.copy` and every file lock.
    for number in machine.attribute_calls + _NEW_ATTRIBUTE_CALLS:
        program += _rule(number, _ERRNO)
    for request in _CHATTR_REQUESTS:
        program += _rule(machine.ioctl, _ERRNO, _Argument(1, request))
    # What goes through a ring passes no filter. Its users fall back on plain calls.
    program += _rule(_IO_URING_SETUP, _ERRNO | errno.ENOSYS)
    if not truncation:
        program += _truncation_rules(machine)
    if not network:
        program += _network_rules(machine, tcp)
    code = b"".join([*program, _step(_RETURN, _ALLOW)])
    buffer = ctypes.create_string_buffer(code)
    forgo_privileges()
    call("prctl", _PR_SET_SECCOMP, _FILTER_MODE, struct.pack("HP", len(code) // 8, ctypes.addressof(buffer)), 0, 0)


def _truncation_rules(machine: _Machine) -> list[bytes]:
    rules = _rule(machine.truncate, _ERRNO | errno.EACCES) + _rule(_OPENAT2, _ERRNO | errno.ENOSYS)
    # Linux empties a file that is opened for reading with O_TRUNC.
    for number, flags in machine.opens.items():
        rules += _rule(number, _ERRNO | errno.EACCES, _Argument(flags, os.O_TRUNC, os.O_TRUNC | _ACCESS_BITS))
    return rules


def _network_rules(machine: _Machine, tcp: bool) -> list[bytes]:
    rules: list[bytes] = []
    for family in (socket.AF_UNIX, _AF_NETLINK):
        rules += _rule(machine.socket, _ALLOW, _Argument(0, family))
    stream = _Argument(1, socket.SOCK_STREAM, _SOCKET_TYPE_BITS)
    for family in (socket.AF_INET, socket.AF_INET6) if tcp else ():
        for protocol in (0, socket.IPPROTO_TCP):
            rules += _rule(machine.socket, _ALLOW, _Argument(0, family), stream, _Argument(2, protocol))
    # TCP Fast Open connects without the `connect` that Landlock checks.
    for number, flags in machine.sends.items():
        rules += _rule(number, _ERRNO | errno.EOPNOTSUPP, _Argument(flags, _MSG_FASTOPEN, _MSG_FASTOPEN))
    return rules + _rule(machine.socket, _ERRNO | errno.EACCES)


def _rule(number: int, answer: int, *arguments: _Argument) -> list[bytes]:
    """Steps that give `answer` to a call with these arguments, and go on to the next rule otherwise."""
    tests = [(_NUMBER_AT, _ALL_BITS, number)]
    tests += [(_ARGUMENTS_AT + 8 * argument.position, argument.mask, argument.value) for argument in arguments]
    steps = [_step(_RETURN, answer)]
    for offset, mask, value in reversed(tests):
        steps = [_step(_LOAD, offset), _step(_AND, mask), _step(_JUMP_IF_EQUAL, value, 0, len(steps)), *steps]
    return steps


def _step(operation: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, operand)
