"""The process that traces jobs. It keeps patches to torch, and whatever a model does, away from the caller.

Each request is a line of JSON on standard input. The answer on standard output is a line of JSON, and after one
that announces a trace, a second line with the trace. The worker itself only imports libraries: the user's code runs
in a fork for each pass.
"""

import contextlib
import gc
import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn, TextIO, cast

from oomcheck import chatter, forks, releases
from oomcheck.config import wire
from oomcheck.errors import InputError, TraceError
from oomcheck.guard import Guard, Supervisor
from oomcheck.guesses import stated
from oomcheck.trace.format import Branches, Trace
from oomcheck.trace.listed_run import ListedRun
from oomcheck.worker.deaths import explain_death
from oomcheck.worker.guards import runs_own_code
from oomcheck.worker.isolation import WorkerIsolation
from oomcheck.worker.reads import Reads
from oomcheck.worker.surveys import Surveys

SCRIPT_TRACER = "oomcheck.run.traced:trace_script"
REHEARSER = "oomcheck.model_script.rehearsed:rehearse_job"
_STOPPED_BY_GUARD = re.compile(r"Permission|not permitted|CalledProcessError|Error building|guard could not")


class _Ended(BaseException):
    """The worker was told to end. It unwinds, so that the pass in progress is killed."""


def main(entry: str, parent: int) -> NoReturn:
    """Serves requests until the worker is told to end. `entry` is `module:function`, the tracer."""
    with contextlib.suppress(_Ended):
        _work(entry, parent)
    os._exit(0)


def _work(entry: str, parent: int) -> None:
    requests, answers = _take_pipes()
    _follow(parent)
    reads = Reads(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    chatter.silence()
    reads.watch()
    try:
        tracer = _import_quickly(entry)
    except Exception as error:
        remedy = releases.remedy(releases.too_old()) or "Check that torch imports."
        _send(answers, {"error": [f"The tracer could not start: {forks.describe(error)}", remedy]})
        os._exit(1)
    _send(answers, {"ready": True})
    server = _Server(tracer, reads, answers)
    try:
        for line in requests:
            server.serve(json.loads(line))
    finally:
        server.close()


class _Server:
    def __init__(self, tracer: Callable[..., Trace], reads: Reads, answers: TextIO) -> None:
        self._tracer, self._reads, self._answers = tracer, reads, answers
        self._imported_by_passes: list[str] = []
        self._guards: dict[str, Guard] = {}
        self._old_libraries: dict[str, str] = {}
        self._supervisor = Supervisor(reads.unnoticed)
        self._surveys, self._check = Surveys(), 0

    def close(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for guard in self._guards.values():
            guard.close()

    def serve(self, request: dict[str, Any]) -> None:
        messages: list[dict[str, Any]]
        try:
            dependencies, trace = self._trace(request)
            messages = [{"dependencies": dependencies}, trace.to_plain()]
        except InputError as error:
            messages = [{"input": vars(error)}]
        except Exception as error:
            said = _explain(error, request["timeout"])
            said.remedy = f"{releases.remedy(releases.too_old() | self._old_libraries)}\n{said.remedy}".strip("\n")
            messages = [{"error": [said.reason, said.remedy, said.fault], "output": getattr(error, "output", "")}]
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.flush()
        for message in messages:
            _send(self._answers, message)

    def _trace(self, request: dict[str, Any]) -> tuple[dict[str, Any], Trace]:
        """The dependencies and the trace for a request. A factory that the guard stops is run again without it."""
        from oomcheck.config.settings import Settings
        from oomcheck.gpus.gpu import Gpu

        settings, gpu = Settings.model_validate(wire.decode(request["settings"])), Gpu(**wire.decode(request["gpu"]))
        tracer, batches = self._tracer, request["shape"]
        if settings.command is not None:
            tracer = _import_quickly(SCRIPT_TRACER)
        elif request["run"]:
            tracer, batches = _import_quickly(REHEARSER), ListedRun(*request["run"])
        if settings.folder:
            os.chdir(settings.folder)

        own_code = runs_own_code(settings)
        if request["check"] != self._check:
            self._surveys, self._check = Surveys(), request["check"]

        def trace_with(guard: Guard | None) -> tuple[dict[str, Any], Trace]:
            shared = (self._imported_by_passes, self._report, guard, self._supervisor)
            isolation = WorkerIsolation(
                self._reads, request["timeout"], *shared, witnessed=request["kept"] and own_code
            )
            isolation.shelved, inherited = self._surveys.with_earlier(request["surveys"])
            isolation.dependencies = dict(inherited)
            known = {"known": Branches.from_plain(request["branches"])} if request["branches"] else {}
            try:
                trace = tracer(settings, gpu, batches, isolation, **known)
            finally:
                self._old_libraries = releases.too_old() | isolation.old_libraries
            said = [*releases.warnings(self._old_libraries), *(guard.assumptions if guard else ())]
            trace.guesses.extend(map(stated, said))
            found = isolation.dependencies
            # The user's code can read past Python, and with the network allowed a script can read from any server.
            unseen = (own_code and not isolation.witnessed) or (settings.allow_network and found["network"])
            found = {**found, "whole": found["whole"] and not unseen}
            surveys = Surveys(isolation.shelved, found)
            self._surveys = surveys.of_headers()
            if found["whole"] and any(guess.key.endswith("_timeout") for guess in trace.doubts):
                return {"whole": False, "surveys": surveys.to_plain()}, trace  # another try gets further
            return found, trace

        try:
            return trace_with(self._guard(request["guard"]))
        except TraceError as error:
            if not request["guard"] or settings.command is not None or not _STOPPED_BY_GUARD.search(error.reason):
                raise
        dependencies, trace = trace_with(None)
        trace.guesses.append(
            stated("The factory does not run under the guard, so it ran without one and may have written files.")
        )
        return dependencies, trace

    def _guard(self, arguments: dict[str, Any] | None) -> Guard | None:
        if arguments is not None and repr(arguments) not in self._guards:
            self._guards[repr(arguments)] = self._reads.unnoticed(
                lambda: Guard(**arguments, supervisor=self._supervisor)
            )
        return self._guards.get(repr(arguments))

    def _report(self, stage: str, done: int, total: int | None) -> None:
        _send(self._answers, {"progress": [stage, done, total]})


def _explain(error: Exception, timeout: float) -> TraceError:
    if not isinstance(error, TraceError):
        error = forks.ForkDied(forks.frames_of(error), raised=forks.describe(error))
    return explain_death(error, timeout) if isinstance(error, forks.ForkDied) else error


def _take_pipes() -> tuple[TextIO, TextIO]:
    """Takes standard input and output for the requests and the answers.

    Afterwards the model reads nothing from standard input, and all that it prints goes to standard error.
    """
    requests = os.fdopen(os.dup(0), "r", encoding="utf-8")
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return requests, answers


def _follow(parent: int) -> None:
    """Ends with the parent, even one that is killed, and takes along every process that a pass has started."""

    def end(*_: object) -> None:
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
    """Imports `module:function` with the garbage collector off.

    Imports make a great many objects and no garbage, so collecting during or after them only costs time.
    """
    gc.disable()
    module, name = entry.split(":")
    tracer = getattr(import_module(module), name)
    gc.freeze()
    gc.set_threshold(200_000, 20, 100)
    gc.enable()
    return cast(Callable[..., Any], tracer)


def _send(answers: TextIO, message: dict[str, Any]) -> None:
    try:
        answers.write(json.dumps(message, separators=(",", ":")) + "\n")
        answers.flush()
    except OSError:
        os._exit(1)
