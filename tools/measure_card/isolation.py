"""Runs a part in a process of its own, so that it has a fresh context, and a crash or a hang loses only its rest."""

import itertools
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

Row = dict[str, Any]
Part = Callable[[], Iterator[Row]]
_GRACE_SECONDS = 3


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _serve(part: Part, most: int | None, pipe: Connection) -> None:
    """Sends each row, and then None or why there are no more."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, so that a part ends its own children
    try:
        for row in itertools.islice(part(), most):
            pipe.send(row)
    except Exception as error:
        pipe.send(one_line(error))
    else:
        pipe.send(None)


def isolated(part: Part, seconds: float, most: int | None = None) -> Row:
    """The rows that came in time, and in `stopped` why some are missing. The caller must not have used CUDA."""
    start = time.monotonic()
    processes = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn")
    receiver, sender = processes.Pipe(duplex=False)
    child = processes.Process(target=_serve, args=(part, most, sender))
    child.start()
    sender.close()
    rows: list[Row] = []
    stopped: str | None = "out of time"
    try:
        while (left := start + seconds - time.monotonic()) > 0 and receiver.poll(left):
            if not isinstance(message := receiver.recv(), dict):
                stopped = message
                break
            rows.append(message)
    except EOFError:
        stopped = "its process died"
    finally:
        child.terminate()
        child.join(_GRACE_SECONDS)
        child.kill()
        child.join()
    return {"rows": rows, "stopped": stopped, "seconds": round(time.monotonic() - start, 1)}
