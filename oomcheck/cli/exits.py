"""The one place where errors and signals become messages and exit codes."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from oomcheck.errors import InputError, TraceError
from oomcheck.report.outcome import BAD_INPUT, FAULT, PASSED, UNKNOWN, Outcome

CLOSED_PIPE = 141
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Exit(BaseException):
    """Ends the command with this code. It passes Typer by, whose own exits use 1, which here means an overflow."""

    def __init__(self, code: int) -> None:
        self.code = code


def exit_code_of(command: Callable[[], None]) -> int:
    try:
        with _signals_as_exits():
            command()
    except Exit as stop:
        return stop.code
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):
            return _closed_pipe()
        if stop.code in (PASSED, BAD_INPUT):
            return BAD_INPUT if stop.code else PASSED
        complain(stop.__context__ or stop)
        return FAULT
    except BrokenPipeError:
        return _closed_pipe()
    except Exception as error:
        complain(error)
        return BAD_INPUT if isinstance(error, InputError) else UNKNOWN if isinstance(error, TraceError) else FAULT
    return PASSED


def complain(error: BaseException) -> None:
    """Writes to standard error. Only a fault of oomcheck's own gets a traceback."""
    with contextlib.suppress(OSError):
        if isinstance(error, InputError | TraceError):
            from oomcheck.report.wording import nearby, printable_lines

            print(f"error: {printable_lines(nearby(str(error)))}", file=sys.stderr)
        else:
            traceback.print_exception(error)
            print(f"error: {Outcome('', error=error).problem}", file=sys.stderr)


def _closed_pipe() -> int:
    """Python flushes both streams as it ends, and would complain of the pipe again."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
    return CLOSED_PIPE


@contextlib.contextmanager
def _signals_as_exits() -> Iterator[None]:
    """Unwinding ends the worker and removes partial files. A second Ctrl-C must not cut that short."""

    def stop(number: int, _: object) -> None:
        for each in before:
            signal.signal(each, signal.SIG_IGN)
        raise Exit(128 + number)

    ours = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.getsignal(number) for number in ours if signal.getsignal(number) != signal.SIG_IGN}
    for number in before:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is stop:
                signal.signal(number, handler)
