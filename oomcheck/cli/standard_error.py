"""All that reaches standard error passes here, so that no line of the user's is taken for a command of a CI system."""

import codecs
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from oomcheck.report.logs import defused

_CHUNK = 2**16
_LONGEST_START = 1024


class Defusing:
    """A text stream that writes to another. A mark may be split between two writes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._line = stream, ""

    def write(self, text: str) -> int:
        safe = defused(self._line + text)
        self._stream.write(safe[len(self._line) :])
        line = safe.rpartition("\n")[2]
        self._line = line if len(line) <= _LONGEST_START else line.lstrip()[:1] + line[-2:]
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def defusing() -> Iterator[None]:
    """For what this process writes from Python."""
    with contextlib.redirect_stderr(sys.stderr and Defusing(sys.stderr)):
        yield


@contextlib.contextmanager
def at_once() -> Iterator[Callable[[str], None]]:
    """Gives a way to write one line to standard error, even while that is held back."""

    def say(line: str) -> None:
        from oomcheck.report.wording import nearby, printable

        with contextlib.suppress(OSError):
            os.write(real, f"{defused(printable(nearby(line)))}\n".encode(errors="backslashreplace"))

    with contextlib.ExitStack() as stack:
        real = -1
        with contextlib.suppress(OSError):  # standard error is closed
            real = os.dup(2)
            stack.callback(os.close, real)
        yield say


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """For what child processes and native code write to the descriptor. It comes out afterwards, by `sys.stderr`."""
    with contextlib.ExitStack() as stack:
        try:
            real = os.dup(2)
            stack.callback(os.close, real)
            held = stack.enter_context(tempfile.TemporaryFile("a+b"))
        except OSError:  # standard error is closed, or no folder can be written
            held = None
        if held is None:
            yield
            return
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                sys.stderr.flush()
            os.dup2(real, 2)
            held.seek(0)
            with contextlib.suppress(OSError):
                for text in codecs.iterdecode(iter(lambda: held.read(_CHUNK), b""), "utf-8", "replace"):
                    sys.stderr.write(text)
                sys.stderr.flush()
