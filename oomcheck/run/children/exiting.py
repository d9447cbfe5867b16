"""What Python does after a script's last line: it waits for threads and processes, and calls the exit handlers."""

import atexit
import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from oomcheck.meta.call_sites import asked_by_user
from oomcheck.meta.state import Tracing
from oomcheck.patching import wrap
from oomcheck.run.children.processes import Processes
from oomcheck.run.children.unwaited import Unwaited
from oomcheck.tracing import swallowed
from oomcheck.tracing.patches import threads

_MOST_SECONDS = 60
"""For each thread, process or program that outlasts the script. After that it is a doubt."""


@contextlib.contextmanager
def as_python_ends(tracing: Tracing, processes: Processes, on_exit_at_once: Callable[[], None]) -> Iterator[None]:
    """Wraps the script. Only the handlers that its own code registers are called, since a library's close its logs."""
    handlers: list[functools.partial[Any]] = []
    programs, own_process = Unwaited(), os.getpid()

    def register(original: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not asked_by_user():
            return original(function, *args, **kwargs)
        handlers.append(functools.partial(function, *args, **kwargs))
        return function

    def unregister(original: Any, function: Callable[..., Any], /) -> None:
        handlers[:] = [each for each in handlers if each.func != function]
        original(function)

    def wait_for_children() -> None:
        processes.wait_for_all(_MOST_SECONDS)
        programs.wait(_MOST_SECONDS)

    def exit_at_once(original: Any, status: int) -> None:
        """Scripts end so to get past a thread or a process group that would hang. Their children live on."""
        if not status and os.getpid() == own_process and asked_by_user():
            wait_for_children()
            on_exit_at_once()
        original(status)

    def end() -> None:
        threads.wait_for_all(tracing, _MOST_SECONDS)
        wait_for_children()
        while handlers:
            try:
                handlers.pop()()
            except Exception as error:  # Python too only prints it
                swallowed.caught(error)
                traceback.print_exc()

    wrap(atexit, "register", register)
    wrap(atexit, "unregister", unregister)
    wrap(os, "_exit", exit_at_once)
    try:
        yield
    except SystemExit as error:
        if not error.code:
            end()
        raise
    end()
