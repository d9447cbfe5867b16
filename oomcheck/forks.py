"""Runs one pass of the user's code in a fork, so that none of its state outlives the pass."""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar, cast

from oomcheck.errors import OomcheckError, TraceError
from oomcheck.patching import patch

T = TypeVar("T")
Frames = list[tuple[str, int]]
"""Files and lines, from the innermost frame out."""

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36  # linux/prctl.h
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_SECONDS_FOR_A_STACK = 0.5
_exit = os._exit
CAN_FORK = hasattr(os, "fork")
OF_HEADERS, EARLIER = "headers", "earlier "
"""How the names start of the shelved items that hold at any batch size, and of those that an earlier check left."""
_endings: list[Callable[[Any], NoReturn]] = []


class ForkDied(TraceError):
    """A pass ended without a result."""

    def __init__(self, frames: Frames, *, status: int | None = None, raised: str = "") -> None:
        """`status` is the exit code or the negated signal. With neither that nor `raised`, the time ran out."""
        super().__init__(f"The job stopped with {raised or f'the status {status}'}.")
        self.frames, self.status, self.raised = frames, status, raised


class _Expired(Exception):
    pass


class Isolation:
    """Where passes run. The worker's own also imports libraries ahead, watches reads and keeps time."""

    redirect: object = None
    """What a Python that a pass starts needs in order to share the pass's view of the files."""
    shelved: Mapping[str, bytes] = {}
    """What the surveys of the passes so far have learnt."""

    def preload(self, modules: Sequence[str], files: Sequence[str]) -> None:
        """Announces the modules of libraries, and the files of the user's, that every pass will import."""

    def run(self, work: Callable[[], T]) -> T:
        return in_fork(work)

    def report(self, stage: str, done: int, total: int | None, *, untimed: bool = False) -> None:
        """Says, from inside a pass, how far it is.

        An `untimed` stage has a limit of its own, and adds to the pass's.
        """

    def finish(self, result: object) -> NoReturn:
        """Ends the pass from deep inside, as if its work had returned this."""
        finish_fork(result)


def finish_fork(result: object) -> NoReturn:
    """Ends the current fork at once, as if its work had returned `result`."""
    if not _endings:
        raise TraceError(
            "The script's loop has no end, and this system cannot fork to cut it short.", "Use Linux or macOS."
        )
    _endings[-1]((result, None, None))


def in_fork(work: Callable[[], T], seconds_left: Callable[[], float] | None = None) -> T:
    """What `work` returns in a fork of this process. Windows cannot fork, so there it runs in this one.

    oomcheck's own errors are raised again here, and anything else that ends the fork raises `ForkDied`. Every process
    that the fork started is killed. With `seconds_left`, call it from the main thread.
    """
    if not CAN_FORK:
        return work()
    _flush()
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as stack:
        child = os.fork()
        if not child:
            _be_the_fork(work, answer, stack)
        status = _wait(child, seconds_left)
        answer.seek(0)
        stack.seek(0)
        if status is None or status or not answer.peek(1):
            main_thread = stack.read().decode(errors="replace").rpartition("hread 0x")[2]  # it is listed last
            raise ForkDied([(file, int(line)) for file, line in _FRAME.findall(main_thread)], status=status)
        result, error, raised = pickle.load(answer)
    if raised:
        raise ForkDied(raised[1], raised=raised[0])
    if error:
        raise error
    return cast(T, result)


def describe(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    return ": ".join(part for part in (type(error).__name__, str(error).strip().split("\n")[0]) if part)


def frames_of(error: BaseException) -> Frames:
    return [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)][::-1]


def signal_at_parent_death(number: int) -> None:
    """Asks Linux to send this process the signal `number` when its parent ends. Elsewhere this does nothing.

    The signal is sent even while native code holds the interpreter.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Makes this process the parent of every descendant whose own parent ends, so that `kill_children` finds it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def children() -> set[int]:
    """The ids of this process's children. Empty where there is no /proc to ask."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(path.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                found.add(int(path.parent.name))
    return found


def kill_children(spared: set[int]) -> None:
    while left := children() - spared:
        for child in left:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _be_the_fork(work: Callable[[], object], answer: IO[bytes], stack: IO[bytes]) -> NoReturn:
    """Runs `work` in the fork, pickles the outcome to `answer` and exits. A crash writes its frames to `stack`."""
    fork = os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == fork:
            faulthandler.dump_traceback(stack, all_threads=False)
        _exit(status)

    def end(outcome: object) -> NoReturn:
        if os.getpid() == fork:  # and not a fork of the job's own that has come back here
            pickle.dump(outcome, answer, pickle.HIGHEST_PROTOCOL)
            answer.flush()
            _flush()
        _exit(0)

    _endings.append(end)
    try:
        os.setsid()  # a group to kill as one, with no terminal to wait for input from
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal_at_parent_death(signal.SIGKILL)
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGUSR2, stack)
        patch(os, "_exit", exit_with_stack)
        outcome: tuple[object, OomcheckError | None, tuple[str, Frames] | None]
        try:
            outcome = work(), None, None
        except OomcheckError as error:
            outcome = None, error, None
        except BaseException as error:
            outcome = None, None, (describe(error), frames_of(error))
        end(outcome)
    finally:
        traceback.print_exc()
        _exit(1)


def _wait(child: int, seconds_left: Callable[[], float] | None) -> int | None:
    """Waits for the fork and returns its status, or None if the time ran out. Either way its whole group is killed."""
    status = None
    try:
        with _alarm(seconds_left):
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except _Expired:
        os.kill(child, signal.SIGUSR2)
        time.sleep(_SECONDS_FOR_A_STACK)
    finally:
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGKILL)
        if status is None:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    return status


@contextlib.contextmanager
def _alarm(seconds_left: Callable[[], float] | None) -> Iterator[None]:
    """Raises `_Expired` inside the block once `seconds_left` gives 0 or less."""

    def expire(*_: object) -> None:
        if seconds_left is None or (seconds := seconds_left()) <= 0:
            raise _Expired
        signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e8))

    if seconds_left is None:
        yield
        return
    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
