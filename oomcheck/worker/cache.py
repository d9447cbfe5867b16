"""Traces kept on disk. A stale one would be a false `fits`, so each is used only while all that it read is unchanged.

A file holds three lines: a checksum of the second; the guards, the dependencies and a checksum of the third; and the
trace. Whatever goes wrong with a file or the folder only costs a new trace. A check that ran out of time keeps no
trace, but what its surveys have read: a checksum, and a line with that and the dependencies.
"""

import contextlib
import gc
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oomcheck.allocator.environment import VARIABLES
from oomcheck.config import wire
from oomcheck.locations import PACKAGE
from oomcheck.trace.format import Node, Trace
from oomcheck.trace.listed_run import ListedRun
from oomcheck.worker.fingerprints import digest, of_status, still_true

if TYPE_CHECKING:
    from oomcheck.config.settings import Settings
    from oomcheck.gpus.gpu import Gpu

SIZE_LIMIT = 512 * 2**20

_NATIVE_VARIABLES = ("TORCH", "PYTORCH", "CUBLAS", "CUDNN", "NCCL", "LD_", "PYTHON")
"""Prefixes of variables that native code reads, which the worker cannot see it do."""
_READERS_OF_TRACES = ("allocator", "analysis", "cli", "report", "result", "workloads")
"""Packages that cannot change a trace, and so are left out of its key."""
_OWN_FILE = re.compile(r"[0-9a-f]{40}-\w+\.(trace|surveys|partial)")
_CARD_DIGITS = 8
_SURVEYS = "unfinished.surveys"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


def default_folder() -> Path:
    if folder := os.environ.get("OOMCHECK_CACHE_DIR"):
        return Path(folder)
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA", "~")}.get(sys.platform, "~/.cache")
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual), "oomcheck")


def job_settings(settings: "Settings") -> dict[str, Any]:
    """The settings that can change a trace. What is known not to is taken out, so that a new key is covered."""
    limits = {"trace_timeout", "advice_timeout"}
    job = settings.model_dump(exclude={"allow_doubts", "batch_size", "data", "gpu", "host", "unguarded", *limits})
    if settings.command is not None:
        given = {"batch_size": settings.given_batch_size if settings.command_takes_batch_size else None}
        # A script's trace may end at the time limit, in a doubt that a longer limit settles.
        limit = {"trace_timeout": settings.trace_timeout}
        return {**job, **given, **limit, "cards": settings.gpu.count, "dims": bool(settings.data)}
    job["dims"] = {name: isinstance(dim, int) for name, dim in settings.dims.items()}
    job["batches_vary"] = bool(settings.data and settings.data.sampler.startswith("dynamic"))  # for torch.compile
    job["training"].update(max_steps=None, gradient_accumulation=settings.training.gradient_accumulation > 1)
    if evaluation := settings.evaluation:
        fixed = {name: isinstance(dim, int) for name, dim in evaluation.dims.items()}
        job["evaluation"].update(batch_size=None, data=None, steps=None, every=None, dims=fixed)
    return job


def job_key(settings: "Settings", gpu: "Gpu") -> str:
    """The key of a job's traces on cards of this kind."""
    return key_on_any_card(settings) + digest(json.dumps([gpu.capability, gpu.multiprocessors]).encode())[:_CARD_DIGITS]


def rehearsal_key(settings: "Settings", gpu: "Gpu", run: ListedRun) -> str:
    """The key of a config's rehearsal on these batches.

    Unlike a config's other traces, a rehearsal holds for its own batches alone, and may end at the time limit.
    """
    job = job_key(settings, gpu)
    return digest(json.dumps([job, run, settings.trace_timeout]).encode()) + job[-_CARD_DIGITS:]


def surveys_key(settings: "Settings", gpu: "Gpu") -> str:
    """The job's key without its time limits, since a survey goes on where it stopped, whatever time it is given."""
    return job_key(settings.model_copy(update={"survey_timeout": 0, "trace_timeout": 0}), gpu)


def key_on_any_card(settings: "Settings") -> str:
    """The start of `job_key`, which covers the settings, the interpreter and oomcheck's own source."""
    variables = sorted(
        item for item in os.environ.items() if item[0].startswith(_NATIVE_VARIABLES) and item[0] not in VARIABLES
    )
    process = [sys.executable, sys.version, sys.path, os.getcwd(), variables, _own_source()]
    return digest(json.dumps([wire.encode(job_settings(settings)), process], default=str).encode())


@cache
def _own_source() -> str:
    """A digest of the sizes and times of oomcheck's own files that can change a trace."""
    found = []
    for folder, below, names in os.walk(PACKAGE):
        below[:] = sorted(set(below) - {"__pycache__", *(_READERS_OF_TRACES if folder == PACKAGE else ())})
        found += [of_status(os.path.join(folder, name)) for name in sorted(names) if name.endswith((".py", ".csv"))]
    return digest(" ".join(found).encode())


def parse_trace(text: bytes) -> Trace:
    collecting = gc.isenabled()
    gc.disable()  # it would walk the many new lists over and over
    try:
        return Trace.from_plain(json.loads(text))
    finally:
        if collecting:
            gc.enable()


@dataclass(frozen=True)
class CachedTrace:
    """Enough of a cached trace to tell whether it holds at a shape and on a card."""

    path: Path
    nodes: list[Node]
    guards: list[int]
    offset: int
    checksum: str
    card: dict[str, Any]
    borrowed: bool


class TraceCache:
    """The folder of traces. It checks an entry's dependencies only once, so make a new one for each check."""

    def __init__(self, folder: Path | None = None, size_limit: int = SIZE_LIMIT) -> None:
        self.folder, self._size_limit = folder or default_folder(), size_limit
        self._entries: dict[str, list[CachedTrace]] = {}
        self._still_true: dict[str, bool] = {}

    def may_hold(self, start_of_key: str) -> bool:
        return any(path.name.startswith(start_of_key) for path in self._files())

    def entries(self, key: str) -> list[CachedTrace]:
        if key not in self._entries:
            found = (
                self._read_entry(path)
                for path in self._files()
                if path.name.startswith(key) and path.suffix == ".trace"
            )
            self._entries[key] = [entry for entry in found if entry]
        return self._entries[key]

    def holds(self, key: str, holds: Callable[[CachedTrace], bool]) -> bool:
        with contextlib.suppress(*_DAMAGE, IndexError):
            return any(map(holds, self.entries(key)))
        return False

    def find(self, key: str, holds: Callable[[CachedTrace], bool]) -> Trace | None:
        for entry in self.entries(key):
            with contextlib.suppress(*_DAMAGE, IndexError):
                if holds(entry) and (trace := self._read_trace(entry)):
                    return trace
        return None

    def store(self, key: str, trace: Trace, text: bytes, dependencies: dict[str, Any]) -> None:
        about = {"nodes": trace.nodes, "guards": trace.guards, "card": trace.card, "checksum": digest(text)}
        about |= {"borrowed": trace.branches.borrowed, "dependencies": dependencies}
        head = json.dumps(about, separators=(",", ":")).encode() + b"\n"
        name = digest(json.dumps([trace.example, trace.card], sort_keys=True).encode())
        self._write(key, f"{name}.trace", head, text)

    def find_surveys(self, key: str) -> dict[str, Any] | None:
        with contextlib.suppress(*_DAMAGE):
            checksum, _, head = (self.folder / f"{key}-{_SURVEYS}").read_bytes().partition(b"\n")
            if checksum.decode() == digest(head) and still_true((surveys := json.loads(head))["dependencies"]):
                return dict(surveys)
        return None

    def store_surveys(self, key: str, surveys: dict[str, Any]) -> None:
        self._write(key, _SURVEYS, json.dumps(surveys).encode(), b"")

    def _write(self, key: str, name: str, head: bytes, rest: bytes) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(".partial", f"{key}-", self.folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.writelines([digest(head).encode() + b"\n", head, rest])
                os.replace(partial, self.folder / f"{key}-{name}")
            finally:
                Path(partial).unlink(missing_ok=True)
            self._trim()

    def _files(self) -> list[Path]:
        try:
            return sorted(path for path in self.folder.iterdir() if _OWN_FILE.fullmatch(path.name))
        except OSError:
            return []

    def _read_entry(self, path: Path) -> CachedTrace | None:
        """The head of a cached trace, or None if it is damaged or anything that it depends on has changed."""
        with contextlib.suppress(*_DAMAGE), path.open("rb") as file:
            checksum, head = file.readline(), file.readline()
            if checksum.strip().decode() != digest(head):
                return None
            about = json.loads(head)
            shared = digest(head[head.index(b'"dependencies":') :])
            if shared not in self._still_true:
                self._still_true[shared] = still_true(about["dependencies"])
            if self._still_true[shared]:
                nodes = [tuple(node) for node in about["nodes"]]
                return CachedTrace(
                    path,
                    nodes,
                    about["guards"],
                    file.tell(),
                    about["checksum"],
                    about["card"],
                    about["borrowed"],
                )
        return None

    def _read_trace(self, entry: CachedTrace) -> Trace | None:
        with entry.path.open("rb") as file:
            file.seek(entry.offset)
            text = file.read()
        if digest(text) != entry.checksum:
            return None
        with contextlib.suppress(OSError):
            entry.path.touch()
        return parse_trace(text)

    def _trim(self) -> None:
        """Removes the files that were used longest ago."""
        files = []
        for path in self._files():
            with contextlib.suppress(OSError):
                files.append((path.stat(), path))
        total = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            total += status.st_size
            if total > self._size_limit:
                path.unlink(missing_ok=True)
