"""Runs a part in a process of its own, so that it has a fresh context, and a crash or a hang loses only its rest."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

Row = dict[str, Any]
Part = Callable[[slice], Iterator[Row]]
"""Measures the points that the slice picks of all its own, so that several processes can share them."""
Point = TypeVar("Point")
_GRACE_SECONDS = 3


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _serve(part: Part, share: slice, most: int | None, pipe: Connection) -> None:
    """Sends each row, and then None or why there are no more."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, so that a part ends its own children
    try:
        for row in itertools.islice(part(share), most):
            pipe.send(row)
    except Exception as error:
        pipe.send(one_line(error))
    else:
        pipe.send(None)


def isolated(part: Part, seconds: float, most: int | None = None, workers: int = 1) -> Row:
    """The rows that came in time, and in `stopped` why some are missing. The caller must not have used CUDA."""
    start = time.monotonic()
    processes = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn")
    children = {}
    for index in range(workers):
        receiver, sender = processes.Pipe(duplex=False)
        children[receiver] = processes.Process(target=_serve, args=(part, slice(index, None, workers), most, sender))
        children[receiver].start()
        sender.close()
    rows: list[Row] = []
    stopped: str | None = None
    working: list[Any] = list(children)
    try:
        while working and (left := start + seconds - time.monotonic()) > 0:
            for receiver in wait(working, left):
                if isinstance(message := _receive(receiver), dict):
                    rows.append(message)
                else:
                    stopped = stopped or message
                    working.remove(receiver)
    finally:
        for child in children.values():
            child.terminate()
        for child in children.values():
            child.join(_GRACE_SECONDS)
            child.kill()
            child.join()
    stopped = stopped or ("out of time" if working else None)
    return {"rows": rows, "stopped": stopped, "seconds": round(time.monotonic() - start, 1)}


def _receive(pipe: Any) -> Row | str | None:
    try:
        return pipe.recv()
    except EOFError:
        return "its process died"


def shuffled(points: list[Point]) -> list[Point]:
    """The first, and then the rest in a fixed random order, so that a run cut short spans them all."""
    return [points[0], *random.Random(0).sample(points[1:], len(points) - 1)]
