"""Watches what the worker process reads, so that a cached trace is dropped when any of it changes."""

import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any, cast

from oomcheck.locations import PACKAGE, in_library, is_users, library_folders
from oomcheck.patching import patch, wrap
from oomcheck.worker import fingerprints

_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "tempfile.mkdtemp", "socket.connect", "os.putenv"}
_MOST_HASHED = 500
_WRITING = os.O_WRONLY | os.O_TRUNC

_SHELL_VARIABLES = ("_", "OLDPWD", "SHLVL")
"""They differ from one command to the next, and are only read by libraries that go through every variable."""


class Reads:
    """Each thing is noted as it was when first read, so an edit during the trace is not missed."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = dict(environment)
        self._seen: dict[str, dict[str, str]] = {kind: {} for kind in fingerprints.CHECKS}
        self._import_folders: dict[str, list[str]] = {}
        self._sought: set[str] = set()
        self._made: set[str] = set()
        self._modules: set[str] = set()
        self.modules_before_a_variable_was_set: list[str] | None = None
        self._network = 0.0
        self._temporary = os.path.join(tempfile.gettempdir(), "")
        self._local = threading.local()

    def watch(self) -> None:
        """Lasts as long as the process."""
        library_folders()

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            """Every `id()` and every look at a frame comes here, and a plain function is the quickest to call."""
            if event in _EVENTS:
                self._audit(event, arguments)

        sys.addaudithook(hook)
        sys.meta_path.insert(0, self)
        self._watch_stat()
        self._watch_links()
        self._watch_environment()
        _compile_user_code_afresh()

    def note_modules(self) -> None:
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            path = _namespace(sys.modules.get(name)).get("__file__")
            if isinstance(path, str) and os.path.isabs(path):
                self._note("content", path)

    def report(self) -> dict[str, Any]:
        self.note_modules()
        scratch = tuple(os.path.join(path, "") for path in self._made if path.startswith(self._temporary))

        def lasting(found: dict[str, Any]) -> dict[str, Any]:
            return {path: value for path, value in found.items() if not os.path.join(path, "").startswith(scratch)}

        report: dict[str, Any] = {kind: lasting(dict(found)) for kind, found in self._seen.items()}
        report["status"] = {path: value for path, value in report["status"].items() if path not in report["content"]}
        imports = lasting(dict(self._import_folders))
        report["imports"] = {folder: fingerprints.importable(names, self._sought) for folder, names in imports.items()}
        return {**report, "sought": sorted(self._sought), "network": self._network}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        """Finds nothing, but notes where a new file would change what this import gives."""
        for entry in sys.path if path is None else list(path):
            folder = os.path.abspath(entry)
            if not in_library(folder):
                self._sought.add(name.rpartition(".")[2])
                if folder not in self._import_folders:
                    self._import_folders[folder] = self.unnoticed(fingerprints.names_in, folder)
            elif path is None:
                self._note("listing", folder)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & _WRITING or arguments[2] & os.O_EXCL:
                self._note_made(arguments[0])
            else:
                self._note("content", arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            caller = sys._getframe(2).f_code.co_filename
            if "importlib" not in caller:  # imports and searches for distributions are covered by `find_spec`
                self._note("listing", "." if arguments[0] is None else arguments[0])
        elif event == "tempfile.mkdtemp" or (event == "os.mkdir" and not os.access(arguments[0], os.F_OK)):
            self._note_made(arguments[0])
        elif event == "os.putenv":
            frame, _ = next(
                pair
                for pair in traceback.walk_stack(sys._getframe(2))
                if pair[0].f_globals.get("__name__") not in ("os", "collections.abc")
            )
            file = frame.f_code.co_filename
            if not (in_library(file) or file.startswith(PACKAGE)):
                self.modules_before_a_variable_was_set = self.modules_before_a_variable_was_set or list(sys.modules)
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            self._network = self._network or time.time()

    def _note_made(self, target: Any) -> None:
        if not isinstance(target, int):
            self._made.add(os.path.abspath(os.fsdecode(target)))

    def _note(self, kind: str, target: Any) -> None:
        if isinstance(target, int) or getattr(self._local, "busy", False):
            return
        path = os.path.abspath(os.fsdecode(target))
        if f"{path}/".startswith((PACKAGE, *_NOT_FILES)) or "__pycache__" in path or path.endswith(".lock"):
            return
        # Hashing every image of a dataset would take as long as reading it.
        if kind == "content" and (in_library(path) or len(self._seen[kind]) > _MOST_HASHED):
            kind = "status"
        if path not in self._seen[kind]:
            self._seen[kind][path] = self.unnoticed(fingerprints.CHECKS[kind], path)

    def unnoticed(self, look: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function without making what it reads a dependency."""
        before, self._local.busy = getattr(self._local, "busy", False), True
        try:
            return look(*arguments)
        finally:
            self._local.busy = before

    def _watch_stat(self) -> None:
        """`os.path.exists` and its kin raise no audit event, and native readers often follow them."""
        real = os.stat

        def stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
            if dir_fd is None:
                self._note("status", path)
            return real(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)

        for supporters in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if real in supporters:
                supporters.add(stat)
        patch(os, "stat", stat)

    def _watch_links(self) -> None:
        """Code that resolves a path opens the target, and so the link itself shows nowhere else."""

        def noting(real: Callable[..., Any], path: Any, *, dir_fd: int | None = None) -> Any:
            if dir_fd is None and not in_library(os.fsdecode(path)):
                self._note("link", path)
            return real(path, dir_fd=dir_fd)

        for name in ("lstat", "readlink"):
            supported = getattr(os, name) in os.supports_dir_fd
            wrap(os, name, noting)
            if supported:
                os.supports_dir_fd.add(getattr(os, name))

    def _note_variable(self, name: str) -> None:
        if name not in self._seen["environment"] and name not in _SHELL_VARIABLES:
            self._seen["environment"][name] = fingerprints.of_variable(name, self._environment)

    def _watch_environment(self) -> None:
        kind: Any = type(os.environ)
        real = kind.__getitem__

        def getitem(environ: Any, name: Any) -> Any:
            copying = sys._getframe(1).f_code.co_name in ("__iter__", "copy")
            if isinstance(name, str | bytes) and not copying:
                self._note_variable(os.fsdecode(name))
            return real(environ, name)

        def iterate(original: Callable[..., Any], environ: Any) -> Any:
            if _for_the_user(sys._getframe(1)):
                self._note_variable(fingerprints.EVERY_VARIABLE)
            return original(environ)

        patch(kind, "__getitem__", getitem)
        wrap(kind, "__iter__", iterate)


def _for_the_user(innermost: FrameType) -> bool:
    """Whether the user's code asked for what is running. A library that is being imported works for itself."""
    for frame, _ in traceback.walk_stack(innermost):
        if is_users(frame.f_code.co_filename):
            return True
        if frame.f_code.co_name == "<module>":
            break
    return False


def _namespace(module: object) -> Mapping[str, Any]:
    """Without waking a lazy module."""
    try:
        return cast(Mapping[str, Any], object.__getattribute__(module, "__dict__"))
    except AttributeError:
        return {}


def _compile_user_code_afresh() -> None:
    """A .pyc file hides an edit of the same size within the same second, and would litter the user's folders."""
    real = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = loader.get_filename(name)
        if in_library(path) or path.startswith(PACKAGE):
            return real(loader, name)
        return loader.source_to_code(loader.get_data(path), path)

    patch(SourceFileLoader, "get_code", get_code)
