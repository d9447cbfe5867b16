"""The process that traces jobs. It keeps patches to torch, and whatever a model does, away from the caller.

Each request is a line of JSON on standard input. The answer on standard output is a line of JSON, and after one
that announces a trace, a second line with the trace. If the process dies, its last lines are Python's stack.
"""

import contextlib
import ctypes
import faulthandler
import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn, TextIO

from oomcheck.config import wire
from oomcheck.errors import InputError, TraceError
from oomcheck.worker.reads import Reads

_exit = os._exit
_PR_SET_PDEATHSIG = 1


def main(entry: str, parent: int) -> NoReturn:
    """`entry` is `module:function`, the tracer."""
    requests, answers = _take_pipes()
    _follow(parent)
    _show_stack_at_death(answers)
    reads = Reads(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    reads.watch()
    try:
        tracer = _import_quickly(entry)
    except Exception as error:
        _send(answers, {"error": [f"The tracer could not start: {_describe(error)}", "Check that torch imports."]})
        _exit(1)
    _send(answers, {"ready": True})
    for line in requests:
        _serve(json.loads(line), tracer, reads, answers)
    _exit(0)


def _take_pipes() -> tuple[TextIO, TextIO]:
    """Afterwards the model reads nothing from standard input, and all that it prints goes to standard error."""
    requests = os.fdopen(os.dup(0), "r", encoding="utf-8")
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return requests, answers


def _follow(parent: int) -> None:
    """Dies with the parent. On Linux the kernel sees to it, even while native code holds the interpreter."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        _exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


def _show_stack_at_death(answers: TextIO) -> None:
    faulthandler.enable(answers, all_threads=False)
    worker = os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == worker:
            faulthandler.dump_traceback(answers, all_threads=False)
        _exit(status)

    os._exit = exit_with_stack


def _import_quickly(entry: str) -> Callable[..., Any]:
    """Imports make a great many objects and no garbage, so collecting during or after them only costs time."""
    gc.disable()
    module, name = entry.split(":")
    tracer = getattr(import_module(module), name)
    gc.freeze()
    gc.set_threshold(200_000, 20, 100)
    gc.enable()
    return tracer


def _serve(request: dict[str, Any], tracer: Callable[..., Any], reads: Reads, answers: TextIO) -> None:
    from oomcheck.config.settings import Settings
    from oomcheck.gpus.gpu import Gpu

    faulthandler.dump_traceback_later(request["timeout"], file=answers, exit=True)
    messages: list[dict[str, Any]]
    try:
        settings = Settings.model_validate(wire.decode(request["settings"]))
        trace = tracer(settings, Gpu(**wire.decode(request["gpu"])), request["shape"])
        messages = [{"dependencies": reads.report()}, trace.to_plain()]
    except InputError as error:
        messages = [{"input": vars(error)}]
    except TraceError as error:
        messages = [{"error": [error.reason, error.remedy]}]
    except BaseException as error:
        frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        messages = [{"raised": _describe(error), "frames": frames[::-1]}]
    faulthandler.cancel_dump_traceback_later()
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.flush()
    for message in messages:
        _send(answers, message)


def _describe(error: BaseException) -> str:
    return ": ".join(part for part in (type(error).__name__, str(error).strip().split("\n")[0]) if part)


def _send(answers: TextIO, message: dict[str, Any]) -> None:
    try:
        answers.write(json.dumps(message, separators=(",", ":")) + "\n")
        answers.flush()
    except OSError:
        _exit(1)
