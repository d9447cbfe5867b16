"""Gets traces: from the cache when it has them, and otherwise from a worker process that starts on first need."""

import contextlib
import json
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, cast

from oomcheck.config import wire
from oomcheck.errors import InputError, TraceError
from oomcheck.forks import ForkDied
from oomcheck.processes import cores, python_command
from oomcheck.trace.format import Branches, Trace
from oomcheck.trace.listed_run import ListedRun
from oomcheck.trace.symbols import Shape
from oomcheck.worker.cache import (
    CachedTrace,
    TraceCache,
    job_key,
    key_on_any_card,
    parse_trace,
    rehearsal_key,
    surveys_key,
)
from oomcheck.worker.deaths import explain_death
from oomcheck.worker.guards import guard_for

if TYPE_CHECKING:
    from oomcheck.config.settings import Settings
    from oomcheck.gpus.gpu import Gpu

Progress = Callable[[str, int, int | None], None]

TRACER = "oomcheck.model_script.traced:trace_job"
START_SECONDS = 300
GRACE_SECONDS = 5
"""The worker times a trace itself, so that it can say where it stood. The client only steps in after this much more."""


class Tracer:
    """Gets traces from the cache or from a worker. Use it in a `with` block, which ends the worker."""

    def __init__(self, cache: TraceCache | None = None, entry: str = TRACER, progress: Progress | None = None) -> None:
        self._cache, self._entry, self._progress = cache, entry, progress
        self._worker: _Worker | None = None
        self._ran_a_script: bool | None = None
        self._wrapped, self._checks = False, 0
        self._ahead: tuple[str, _Worker] | None = None

    def __enter__(self) -> "Tracer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in filter(None, (self._worker, self._ahead and self._ahead[1])):
            worker.end()
        self._worker = self._ahead = None
        self._wrapped = False

    def expect(self, settings: "Settings | None" = None) -> None:
        """Starts the worker unless the cache may have the trace, before the card or even the config is known."""
        if not (self._cache and self._cache.may_hold(key_on_any_card(settings) if settings else "")):
            self._started()

    def begin_check(self) -> None:
        """Notes that the next traces are of another job, whose data is surveyed anew."""
        self._checks += 1

    def prepare(self, settings: "Settings", gpu: "Gpu") -> None:
        """Lets a worker that is sure to be needed import torch while the caller reads the data."""
        if not (self._cache and self._cache.entries(job_key(settings, gpu))):
            self._started()

    def anticipate(self, settings: "Settings", gpu: "Gpu", shape: Shape, holds: Callable[[CachedTrace], bool]) -> None:
        """Has a second worker make a trace that will be wanted soon, if there is a second core for it."""
        key = job_key(settings, gpu)
        if self._ahead or cores() < 2 or (self._cache and self._cache.holds(key, holds)):
            return
        request = self._request(settings, gpu, shape)
        self._ahead = key, _Worker(self._entry)
        self._ahead[1].send(request)

    def anticipated(self, settings: "Settings", gpu: "Gpu") -> Trace | None:
        """The trace that `anticipate` started, given only once. None if it failed; `trace` then says why."""
        if not self._ahead or self._ahead[0] != job_key(settings, gpu):
            return None
        key, worker = self._ahead
        try:
            return self._keep(key, *worker.receive())
        except (InputError, TraceError):
            return None
        finally:
            self._ahead = None
            worker.end()

    def trace(
        self,
        settings: "Settings",
        gpu: "Gpu",
        shape: Shape,
        holds: Callable[[CachedTrace], bool],
        known: Branches | None = None,
    ) -> Trace:
        """A trace that holds at `shape`. `holds` says whether a cached one does. `known` branches are not searched."""
        key = job_key(settings, gpu)
        if self._cache and (cached := self._cache.find(key, holds)):
            return cached
        self._started()  # it imports torch while the guard is chosen
        request = self._request(settings, gpu, shape, known)
        if self._cache and settings.command is not None:
            request["surveys"] = self._cache.find_surveys(surveys_key(settings, gpu))
        dependencies, text = self._ask(request)
        if self._cache and "surveys" in dependencies:
            self._cache.store_surveys(surveys_key(settings, gpu), dependencies["surveys"])
        return self._keep(key, dependencies, text)

    def rehearse(self, settings: "Settings", gpu: "Gpu", run: ListedRun, holds: Callable[[CachedTrace], bool]) -> Trace:
        """The trace of a config's whole run on these batches."""
        key = rehearsal_key(settings, gpu, run)
        if self._cache and (cached := self._cache.find(key, holds)):
            return cached
        return self._keep(key, *self._ask({**self._request(settings, gpu, {}), "run": run}))

    def _ask(self, request: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
        worker = self._started_for(request)
        try:
            worker.send(request)
            return worker.receive(self._progress)
        except BaseException:
            if not worker.idle:
                self.close()
            raise

    def _keep(self, key: str, dependencies: dict[str, Any], text: bytes) -> Trace:
        trace = parse_trace(text)
        if self._cache and dependencies["whole"]:
            self._cache.store(key, trace, text, dependencies)
        return trace

    def _started(self) -> "_Worker":
        self._worker = self._worker or _Worker(self._entry)
        return self._worker

    def _started_for(self, request: dict[str, Any]) -> "_Worker":
        """A worker that can serve this request.

        Scripts and `model` configs share no worker: a script's patches must come before the libraries' imports. macOS
        guards a whole process from its start, so a script gets a new worker there.
        """
        guard, is_script = request["guard"], request["is_script"]
        if self._ran_a_script is not None and self._ran_a_script != is_script:
            self.close()
        self._ran_a_script = is_script
        if guard and guard["kind"] == "sandbox-exec" and not self._wrapped:
            from oomcheck.guard import wrap_command

            self.close()
            self._wrapped, self._worker = (
                True,
                _Worker(self._entry, lambda words: wrap_command(guard["kind"], words, network=guard["network"])),
            )
        return self._started()

    def _request(self, settings: "Settings", gpu: "Gpu", shape: Shape, known: Branches | None = None) -> dict[str, Any]:
        return {
            "settings": wire.encode(settings.model_dump(exclude_unset=True)),
            "gpu": wire.encode({**asdict(gpu), "guesses": ()}),
            "shape": dict(shape),
            "run": None,
            "branches": known,
            "check": self._checks,
            "surveys": None,
            "kept": self._cache is not None,
            "is_script": settings.command is not None,
            "timeout": min(settings.trace_timeout, threading.TIMEOUT_MAX / 2),
            "guard": guard_for(settings) if self._entry == TRACER else None,
        }


class _Worker:
    def __init__(self, entry: str, wrap: Callable[[list[str]], list[str]] = list) -> None:
        self._process = subprocess.Popen(
            wrap(python_command("oomcheck.worker.server", entry, os.getpid())),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ,  # what the cache compares; native code may have added to the process's own
            start_new_session=True,  # Ctrl-C goes to the caller alone, which then ends the worker
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self._ready = self._expired = self._killed = False
        self._timeout = 0.0
        self.idle = True
        """Whether it has answered every request, and so can take another."""

    def send(self, request: dict[str, Any]) -> None:
        self._timeout, self.idle = request["timeout"], False
        with self._deadline(START_SECONDS), contextlib.suppress(OSError):  # a dead worker shows in the answer
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()

    def receive(self, progress: Progress | None = None) -> tuple[dict[str, Any], bytes]:
        """The trace's dependencies, and the trace as JSON."""
        if not self._ready:
            with self._deadline(START_SECONDS):
                self._answer(START_SECONDS)
            self._ready = True
        while True:
            with self._deadline(self._timeout + GRACE_SECONDS):
                answer = self._answer(self._timeout)
            if "progress" not in answer:
                break
            if progress:
                progress(*answer["progress"])
        with self._deadline(self._timeout + GRACE_SECONDS):
            dependencies = answer["dependencies"]
            text = self._answers.readline()
            if not text.endswith(b"\n"):
                raise self._death(self._timeout)
            self.idle = True
            return dependencies, text

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            with contextlib.suppress(OSError):
                if os.name == "posix":
                    os.killpg(self._process.pid, signal.SIGKILL)
                else:
                    self._process.kill()

    def end(self) -> None:
        """Tells the worker to end, which ends its own forks.

        Giving its memory back takes a while, which nobody need wait for.
        """
        self._process.terminate()
        for pipe in (self._requests, self._answers):
            with contextlib.suppress(OSError):
                pipe.close()
        threading.Thread(target=self._process.wait, daemon=True).start()

    @contextlib.contextmanager
    def _deadline(self, seconds: float) -> Iterator[None]:
        def expire() -> None:
            self._expired = True
            self.kill()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _answer(self, timeout: float) -> dict[str, Any]:
        line = self._answers.readline()
        if not (line.startswith(b"{") and line.endswith(b"\n")):
            raise self._death(timeout)
        answer = json.loads(line)
        self.idle = self._ready and not answer.keys() & {"dependencies", "progress"}
        if "input" in answer:
            raise InputError(**answer["input"])
        if "error" in answer:
            error = TraceError(*answer["error"])
            error.output = answer.get("output", "")
            raise error
        return cast(dict[str, Any], answer)

    def _death(self, timeout: float) -> TraceError:
        """The error for a worker that has itself ended, as in a library that it imports.

        The end of a pass is reported by the worker.
        """
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        status = self._process.wait()
        return explain_death(ForkDied([], status=None if self._expired else status), timeout)
