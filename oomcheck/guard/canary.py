"""Things outside a guard, made for the purpose, which a trial pass tries to harm before any script runs."""

import contextlib
import os
import select
import signal
import socket
import sys
import tempfile
from collections.abc import Callable

from oomcheck.guard.scratch import make_scratch, remove_tree

_SHARED_MEMORY = "/dev/shm"
_SIGNAL_ARRIVED, _NO_SEMAPHORES = 10, 11
_FAULTS = {_SIGNAL_ARRIVED: "a process outside it was signalled", _NO_SEMAPHORES: "loader workers cannot run in it"}
_CONTENT = b"canary"

Targets = tuple[list[str], str, int, int]
"""Files, a Unix socket, a TCP port and a process."""


def faults(trial: Callable[[Targets], int], *, network: bool) -> list[str]:
    """What gets through a guard. `trial` calls `main` inside it, in another process, and returns the exit code."""
    with contextlib.ExitStack() as stack:
        folders = [make_scratch()]
        with contextlib.suppress(OSError):
            folders.append(tempfile.mkdtemp(prefix="oomcheck-", dir=_SHARED_MEMORY))
        files = [f"{folder}/file" for folder in folders]
        for folder, path in zip(folders, files, strict=True):
            stack.callback(remove_tree, folder)
            with open(path, "wb") as file:
                file.write(_CONTENT)
        before = [_state(path) for path in files]
        listeners: dict[socket.socket, str] = {}
        address, port = "", 0
        if not network:
            with contextlib.suppress(OSError):  # Where nothing can listen, there is nothing to reach.
                listener = stack.enter_context(socket.create_server(f"{folders[0]}/socket", family=socket.AF_UNIX))
                listeners[listener], address = "a Unix socket outside it was reached", listener.getsockname()
            with contextlib.suppress(OSError):
                listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                listeners[listener], port = "a TCP port outside it was reached", listener.getsockname()[1]
        status = trial((files, address, port, os.getpid()))
        found = [
            f"a file in {os.path.dirname(folder)} was changed"
            for folder, path, state in zip(folders, files, before, strict=True)
            if _state(path) != state
        ]
        found += [listeners[listener] for listener in select.select(list(listeners), [], [], 0)[0]]
    if status:
        found.append(_FAULTS.get(status, f"a trial in it ended with the status {status}"))
    return found


def main(files: list[str], address: str, port: int, process: int) -> None:
    """Tries each harm, and exits with a code that says what only this side can tell."""
    for path in files:
        with contextlib.suppress(OSError), open(path, "ab") as file:
            file.write(b"!")
        with contextlib.suppress(OSError):
            os.truncate(path, 1)
        with contextlib.suppress(OSError):
            os.chmod(path, 0o400)
        with contextlib.suppress(OSError):
            os.unlink(path)
    if address:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.connect(address)
    if port:
        with contextlib.suppress(OSError), socket.socket() as sock:
            sock.connect(("127.0.0.1", port))
    with contextlib.suppress(OSError):
        os.kill(process, signal.SIGURG)  # A process ignores it unless it has asked for it.
        sys.exit(_SIGNAL_ARRIVED)
    if len(files) > 1:  # Without a /dev/shm to write in, a missing semaphore is not the guard's doing.
        import multiprocessing

        try:
            multiprocessing.get_context("fork").Lock()
        except OSError:
            sys.exit(_NO_SEMAPHORES)


def _state(path: str) -> tuple[int, bytes] | None:
    try:
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_mode, file.read()
    except OSError:
        return None
