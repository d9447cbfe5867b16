"""The process that traces jobs. It keeps patches to torch, and whatever a model does, away from the caller.

Each request is a line of JSON on standard input. The answer on standard output is a line of JSON, and after one
that announces a trace, a second line with the trace. The worker itself only imports libraries: the user's code runs
in a fork for each pass.
"""

import contextlib
import gc
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn, TextIO, cast

from oomcheck import forks
from oomcheck.config import wire
from oomcheck.errors import InputError, TraceError
from oomcheck.worker.deaths import explain_death
from oomcheck.worker.isolation import WorkerIsolation
from oomcheck.worker.reads import Reads


class _Ended(BaseException):
    """The worker was told to end. It unwinds, so that the pass in progress is killed."""


def main(entry: str, parent: int) -> NoReturn:
    """`entry` is `module:function`, the tracer."""
    with contextlib.suppress(_Ended):
        _work(entry, parent)
    os._exit(0)


def _work(entry: str, parent: int) -> None:
    requests, answers = _take_pipes()
    _follow(parent)
    reads = Reads(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    reads.watch()
    try:
        tracer = _import_quickly(entry)
    except Exception as error:
        _send(answers, {"error": [f"The tracer could not start: {forks.describe(error)}", "Check that torch imports."]})
        os._exit(1)
    _send(answers, {"ready": True})
    imported_by_passes: list[str] = []
    for line in requests:
        request = json.loads(line)
        _serve(request, tracer, WorkerIsolation(reads, request["timeout"], imported_by_passes), answers)


def _take_pipes() -> tuple[TextIO, TextIO]:
    """Afterwards the model reads nothing from standard input, and all that it prints goes to standard error."""
    requests = os.fdopen(os.dup(0), "r", encoding="utf-8")
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return requests, answers


def _follow(parent: int) -> None:
    """Ends with the parent, even one that is killed, and takes along every process that a pass has started."""

    def end(*_: object) -> None:
        forks.kill_children(spared=set())
        raise _Ended

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, end)
    forks.adopt_orphans()
    forks.signal_at_parent_death(signal.SIGTERM)
    if sys.platform == "darwin" or (os.name == "posix" and os.getppid() != parent):
        threading.Thread(target=watch, daemon=True).start()


def _import_quickly(entry: str) -> Callable[..., Any]:
    """Imports make a great many objects and no garbage, so collecting during or after them only costs time."""
    gc.disable()
    module, name = entry.split(":")
    tracer = getattr(import_module(module), name)
    gc.freeze()
    gc.set_threshold(200_000, 20, 100)
    gc.enable()
    return cast(Callable[..., Any], tracer)


def _serve(request: dict[str, Any], tracer: Callable[..., Any], isolation: WorkerIsolation, answers: TextIO) -> None:
    from oomcheck.config.settings import Settings
    from oomcheck.gpus.gpu import Gpu

    messages: list[dict[str, Any]]
    try:
        settings = Settings.model_validate(wire.decode(request["settings"]))
        trace = tracer(settings, Gpu(**wire.decode(request["gpu"])), request["shape"], isolation)
        messages = [{"dependencies": isolation.dependencies}, trace.to_plain()]
    except InputError as error:
        messages = [{"input": vars(error)}]
    except TraceError as error:
        said = explain_death(error, request["timeout"]) if isinstance(error, forks.ForkDied) else error
        messages = [{"error": [said.reason, said.remedy]}]
    except Exception as error:
        said = explain_death(forks.ForkDied(forks.frames_of(error), raised=forks.describe(error)), 0)
        messages = [{"error": [said.reason, said.remedy]}]
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.flush()
    for message in messages:
        _send(answers, message)


def _send(answers: TextIO, message: dict[str, Any]) -> None:
    try:
        answers.write(json.dumps(message, separators=(",", ":")) + "\n")
        answers.flush()
    except OSError:
        os._exit(1)
