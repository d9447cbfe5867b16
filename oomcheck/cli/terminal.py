"""Standard output and standard error: colour, width, and the progress bar."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from oomcheck import chatter
from oomcheck.cli.standard_error import held_back
from oomcheck.errors import InputError

if TYPE_CHECKING:
    from oomcheck.cli.progress_bar import ProgressBar
    from oomcheck.report.screen import Screen

_NARROWEST, _WIDEST = 40, 110


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def screen_for(stream: TextIO | None) -> "Screen":
    """None stands for a file."""
    from oomcheck.report.screen import Screen

    if stream is None:
        return Screen()
    screen = Screen(unicode=(stream.encoding or "").lower().startswith("utf"))
    screen.colour = not os.environ.get("NO_COLOR") and (_is_terminal(stream) or bool(os.environ.get("FORCE_COLOR")))
    with contextlib.suppress(OSError, ValueError):
        screen.width = min(max(os.get_terminal_size(stream.fileno()).columns or screen.width, _NARROWEST), _WIDEST)
    return screen


def show(text: str) -> None:
    """Writes to standard output, with escapes for what its encoding lacks."""
    if sys.stdout is None:
        raise BrokenPipeError
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the last flush fails too, and changes the exit code
        raise InputError(f"standard output cannot be written: {error.strerror}") from None


@contextlib.contextmanager
def working(title: str = "") -> Iterator["ProgressBar | None"]:
    """Shows progress on a terminal, and keeps a user's prints off standard output, and libraries quiet."""
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),
            _terminal() as terminal,
            held_back(),
            chatter.silenced(),
            _progress_bar(terminal, title) if terminal else contextlib.nullcontext() as progress,
        ):
            yield progress
    except SystemExit as stop:
        raise RuntimeError(f"the check exited with {stop.code!r} before it had a verdict") from stop


def _terminal() -> contextlib.AbstractContextManager[TextIO | None]:
    """A way of its own to the terminal, since standard error is held back."""
    if not _is_terminal(sys.stderr):
        return contextlib.nullcontext()
    return open(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding, errors="backslashreplace")


def _progress_bar(terminal: TextIO, title: str) -> "ProgressBar":
    from oomcheck.cli.progress_bar import ProgressBar  # rich is slow to import, and only a terminal needs it

    return ProgressBar(terminal, title)
