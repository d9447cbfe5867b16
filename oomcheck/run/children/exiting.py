"""What Python does after a script's last line: it waits for threads and processes, and calls the exit handlers."""

import atexit
import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from oomcheck.locations import is_users
from oomcheck.meta.call_sites import caller
from oomcheck.meta.state import Tracing
from oomcheck.patching import wrap
from oomcheck.run.children.processes import Processes
from oomcheck.run.children.unwaited import Unwaited
from oomcheck.tracing.patches import threads


@contextlib.contextmanager
def as_python_ends(tracing: Tracing, processes: Processes) -> Iterator[None]:
    """Wraps the script. Only the handlers that its own code registers are called, since a library's close its logs."""
    handlers: list[functools.partial[Any]] = []
    programs = Unwaited()

    def register(original: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not is_users(caller().f_code.co_filename):
            return original(function, *args, **kwargs)
        handlers.append(functools.partial(function, *args, **kwargs))
        return function

    def unregister(original: Any, function: Callable[..., Any], /) -> None:
        handlers[:] = [each for each in handlers if each.func != function]
        original(function)

    def end() -> None:
        threads.wait_for_all(tracing)
        processes.wait_for_all()
        programs.wait()
        while handlers:
            try:
                handlers.pop()()
            except Exception:  # Python too only prints it
                traceback.print_exc()

    wrap(atexit, "register", register)
    wrap(atexit, "unregister", unregister)
    try:
        yield
    except SystemExit as error:
        if not error.code:
            end()
        raise
    end()
