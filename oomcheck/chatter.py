"""Keeps the warnings and log lines of libraries off the terminal. They speak of a run that is only pretended."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator

from oomcheck.locations import is_users

_restorers: list[Callable[[], None]] = []


def silence() -> None:
    """Drops libraries' warnings and log lines on their way out, so the job's levels and filters stay its own.

    Logged errors and the user's own log lines stay. No warning does: a library's names the user's line, not its own.
    """
    call_handlers, show_warning = logging.Logger.callHandlers, warnings.showwarning

    def unless_chatter(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR or is_users(record.pathname):
            call_handlers(logger, record)

    def restore() -> None:
        logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign]
        warnings.showwarning = show_warning

    logging.Logger.callHandlers = unless_chatter  # type: ignore[method-assign, assignment]
    warnings.showwarning = lambda *_, **__: None
    _restorers.append(restore)


def allow() -> None:
    """Undoes the last `silence`, if there is one."""
    if _restorers:
        _restorers.pop()()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    silence()
    try:
        yield
    finally:
        allow()
