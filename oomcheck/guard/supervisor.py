"""A thread of the worker that the kernel asks before it makes certain system calls of a pass, or of any descendant.

It sees what no filter can, such as a path. It is in the worker since Yama lets only an ancestor read a process's
memory. The numbers and layouts are from linux/seccomp.h; seccomp_unotify(2) describes the exchange.
"""

import _thread
import contextlib
import errno
import os
import pickle
import select
import signal
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any

from oomcheck.guard import filters
from oomcheck.guard.calls import OLDER_FORMS, Call, Done, Rule
from oomcheck.guard.filters import ALLOW, ASK, ERRNO, Argument, rule
from oomcheck.guard.layer import WRITING
from oomcheck.guard.system import UNWATCHED
from oomcheck.patching import wrap

_NEW_LISTENER, _WAIT_KILLABLE = 1 << 3, 1 << 5
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_GO_ON, _WAKE_ON_THIS_CORE = 1, 1
_REQUEST = struct.Struct("QIIiIQ6Q")
_AT_EMPTY_PATH = 0x1000
# MSG_DONTROUTE and MSG_CONFIRM mean nothing on a Unix socket. They mark the one message that must pass unasked: that
# which hands the listener over.
_HANDOVER = 0x4 | 0x800
_LONGEST_MESSAGE = 1 << 17
_NAMES = {number: name for name, number in filters.NUMBERS.items()}


class Supervisor:
    """Answers the system calls of passes, in a thread that runs inside `around` and lasts as long as the process.

    Make it in the worker.

    A `witness` that is set before a pass is forked is shown that pass's calls, ahead of the rules.
    """

    def __init__(self, around: Callable[[Callable[[], None]], None] = lambda serve: serve()) -> None:
        self.witness: Rule | None = None
        self.attends = False
        """In a pass, whether `enter` has succeeded."""
        self._line: socket.socket | None = None
        if filters.is_available() and _may_read_memory():
            self._line, self._far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            _thread.start_new_thread(around, (self._serve,))  # The tracer replaces `threading.Thread.start`.

    def enter(self, rules: Sequence[Rule] = ()) -> None:
        """Puts this fork, which must have one thread, under the rules for good. Raises OSError if it cannot."""
        if self._line is None:
            raise OSError(errno.ENOSYS, "this system has no seccomp, or lets no process read another's memory")
        with self._line, self._far_end:
            if not (names := {name for each in self._with_witness(rules) for name in each.calls}):
                return
            steps = _filter(names | {older for older, newer in OLDER_FORMS.items() if newer in names})
            try:
                listener = filters.install(steps, _NEW_LISTENER | _WAIT_KILLABLE)
            except OSError:  # Before Linux 5.19 a signal can interrupt a call that is already being answered.
                listener = filters.install(steps, _NEW_LISTENER)
            handed = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))
            self._line.sendmsg([pickle.dumps(list(rules))], [handed], _HANDOVER)
            os.close(listener)
        self.attends = True
        wrap(signal, "signal", _restarting_after_children)

    def _with_witness(self, rules: Sequence[Rule]) -> list[Rule]:
        return [self.witness, *rules] if self.witness else list(rules)

    def _serve(self) -> None:
        """Takes each pass's listener and rules as they are handed over, and answers that pass's calls."""
        from fcntl import ioctl  # Windows has none.

        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They must interrupt the main thread.
        passes: dict[int, list[Rule]] = {}
        poller = select.poll()
        poller.register(self._far_end, select.POLLIN)
        while True:
            for ready, events in poller.poll():
                if ready not in passes:
                    message, listeners, *_ = socket.recv_fds(self._far_end, _LONGEST_MESSAGE, 1)
                    if not listeners:
                        return
                    passes[listeners[0]] = self._with_witness(pickle.loads(message))
                    poller.register(listeners[0], select.POLLIN)
                    with contextlib.suppress(OSError):  # From Linux 6.6 on.
                        ioctl(listeners[0], _SET_FLAGS, _WAKE_ON_THIS_CORE)
                elif events & select.POLLIN:
                    with contextlib.suppress(OSError):  # The caller was killed meanwhile.
                        _answer(ready, passes[ready], ioctl)
                elif events & select.POLLHUP:
                    poller.unregister(ready)
                    del passes[ready]
                    os.close(ready)


def _restarting_after_children(real: Callable[..., Any], number: int, handler: Any) -> Any:
    """Stands in for `signal.signal`, and makes SIGCHLD restart the call that it interrupts.

    A signal makes a call fail with EINTR while it waits for the supervisor, even one that otherwise never does.

    Every DataLoader with workers handles SIGCHLD, which comes unasked, so that signal must restart the call.
    """
    before = real(number, handler)
    if number == signal.SIGCHLD:
        signal.siginterrupt(number, False)
    return before


def _may_read_memory() -> bool:
    """Whether a process may read its descendants' memory.

    Level 3 of Yama's ptrace_scope allows it to nobody. See the kernel's admin-guide/LSM/Yama.
    """
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as level:
        return level.read().strip() != "3"
    return True


def _filter(names: set[str]) -> list[bytes]:
    """The steps of a filter that asks the supervisor about the named calls, but for forms that need no answer."""
    steps = [
        *rule("sendmsg", ALLOW, Argument(2, _HANDOVER)),
        *rule("sendto", ALLOW, Argument(4, 0), Argument(4, 0, upper=True)),  # no address
        *rule("newfstatat", ALLOW, Argument(0, UNWATCHED)),
        *rule("openat", ALLOW, Argument(0, UNWATCHED), Argument(2, 0, WRITING)),
        *rule("newfstatat", ALLOW, Argument(3, _AT_EMPTY_PATH)),  # glibc's `fstat`
        *rule("openat2", ERRNO | errno.ENOSYS),  # Its users fall back on `openat`.
    ]
    return steps + [step for name in sorted(names) for step in rule(name, ASK)]


def _answer(listener: int, rules: Sequence[Rule], ioctl: Callable[..., int]) -> None:
    """Receives one waiting call, puts it to the rules, and sends the kernel their decision."""
    request = bytearray(_REQUEST.size)
    ioctl(listener, _RECEIVE, request)
    fields = _REQUEST.unpack(request)
    key, call = fields[0], Call(_NAMES[fields[3]], fields[1], fields[6:])
    result, error, flags = 0, 0, _GO_ON
    try:
        concerned = [each for each in rules if call.name in each.calls]
        for at, each in enumerate(concerned):
            if (done := each.answer(call)) is not None:
                if done.path not in ("", call.path):  # A link that only the layer has led there, unseen by a witness.
                    call.path = done.path
                    for earlier in concerned[:at]:
                        earlier.answer(call)
                result, flags = _result(listener, key, call, done, ioctl), 0
                break
    except Exception as failure:  # Unanswered, the pass would wait for ever.
        error, flags = getattr(failure, "errno", None) or errno.EIO, 0
    ioctl(listener, _SEND, bytearray(struct.pack("QqiI", key, result, -error, flags)))


def _result(listener: int, key: int, call: Call, done: Done, ioctl: Callable[..., int]) -> int:
    """What a call that the supervisor made returns: the caller's own descriptor for the opened file, or 0."""
    if done.descriptor is None:
        return 0
    try:
        added = struct.pack("QIIII", key, 0, done.descriptor, 0, call.number(2) & os.O_CLOEXEC)
        return ioctl(listener, _ADD_DESCRIPTOR, bytearray(added))
    finally:
        os.close(done.descriptor)
