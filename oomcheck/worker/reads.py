"""Watches from inside Python what the worker reads, so that a cached trace is dropped when any of it changes.

That is variables, the search for modules, and files. The files of a pass are left to a `Witness` where there is one.
"""

import functools
import os
import re
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import IO, Any, cast

from oomcheck.locations import PACKAGE, in_library, is_users, library_folders
from oomcheck.patching import patch, wrap
from oomcheck.worker import fingerprints
from oomcheck.worker.files_read import FilesRead

_STARTS_A_PROGRAM = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"}
_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "socket.connect", "os.putenv", *_STARTS_A_PROGRAM}
_STANDARD = os.path.dirname(os.__file__)
_FINDS_PACKAGES = re.compile("importlib|pkg_resources")
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL


class Reads:
    """What the worker has read, each thing as it was when first read, so an edit during the trace is not missed."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = dict(environment)
        self._files = FilesRead()
        self._variables: dict[str, str] = {}
        self._import_folders: dict[str, list[str]] = {}
        self._sought: set[str] = set()
        self._modules: set[str] = set()
        self.modules_before_a_variable_was_set: list[str] | None = None
        self._network = 0.0
        self._witnessed = False
        self.listed_for_imports: Counter[str] = Counter()
        """How often each folder was listed in this pass to find modules."""
        self._from_forks: IO[bytes] | None = None
        self._pass = 0
        self._local = threading.local()

    def watch(self) -> None:
        """Installs the hooks that note what is read. They last as long as the process."""
        library_folders()

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            """Passes on the events that matter.

            Every `id()` and every look at a frame comes here, and a plain function is the quickest to call.
            """
            if event in _EVENTS:
                self._audit(event, arguments)

        sys.addaudithook(hook)
        sys.meta_path.insert(0, self)
        self._watch_stat()
        self._watch_links()
        self._watch_environment()
        _compile_user_code_afresh()

    def begin_pass(self) -> None:
        """Opens the file through which a pass's own forks, such as loader workers, report the variables they read.

        Call it in the fork, before the guard.
        """
        self._pass, self._from_forks = os.getpid(), self.unnoticed(tempfile.TemporaryFile, "a+b", 0)

    def leave_files_to_a_witness(self) -> None:
        self._witnessed = True
        self.listed_for_imports.clear()

    def note_modules(self) -> None:
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            path = _namespace(sys.modules.get(name)).get("__file__")
            if isinstance(path, str) and os.path.isabs(path):
                self._note("content", path)

    def report(self) -> dict[str, Any]:
        self.note_modules()
        if self._from_forks:
            self._from_forks.seek(0)
            for name in self._from_forks.read().split(b"\0")[:-1]:
                self._note_variable(os.fsdecode(name))
        imports = self._files.lasting(self._import_folders)
        return {
            **self._files.report(),
            "environment": dict(self._variables),
            "imports": {folder: fingerprints.importable(names, self._sought) for folder, names in imports.items()},
            "sought": sorted(self._sought),
            "network": self._network,
            "whole": True,
        }

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        """Finds nothing, but notes where a new file would change what this import gives."""
        for entry in sys.path if path is None else list(path):
            folder = os.path.abspath(entry)
            if not in_library(folder):
                self._sought.add(name.rpartition(".")[2])
                if folder not in self._import_folders:
                    self._import_folders[folder] = self.unnoticed(fingerprints.names_in, folder)
            elif path is None:
                self._note_file("listing", folder)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & _WRITING:
                self._note_made(arguments[0])
            else:
                self._note("content", arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            folder = "." if arguments[0] is None else arguments[0]
            # Imports and searches for distributions are covered by `find_spec`.
            if not (self._is_busy() or _FINDS_PACKAGES.search(sys._getframe(2).f_code.co_filename)):
                self._note("listing", folder)
            elif not isinstance(folder, int):
                self.listed_for_imports[os.path.abspath(os.fsdecode(folder))] += 1
        elif event == "os.mkdir":
            if not os.access(arguments[0], os.F_OK):
                self._note_made(arguments[0])
        elif event in _STARTS_A_PROGRAM:
            if _started_by_the_user(sys._getframe(2)):  # It is given all variables, and may read any.
                self._note_variable(fingerprints.EVERY_VARIABLE)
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
            self._files.note_made(os.path.abspath(os.fsdecode(target)))

    def _note(self, kind: str, target: Any) -> None:
        is_lost = self._pass and os.getpid() != self._pass  # a loader's worker reports no files
        if not (self._witnessed or is_lost or isinstance(target, int) or self._is_busy()):
            self._note_file(kind, os.path.abspath(os.fsdecode(target)))

    def _note_file(self, kind: str, path: str) -> None:
        self.unnoticed(self._files.note, kind, path)

    def _is_busy(self) -> bool:
        return getattr(self._local, "busy", False)

    def unnoticed(self, look: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function without making what it reads a dependency."""
        before, self._local.busy = self._is_busy(), True
        try:
            return look(*arguments)
        finally:
            self._local.busy = before

    def _watch_stat(self) -> None:
        """Notes each path given to `os.stat`.

        `os.path.exists` and its kin raise no audit event, and native readers often follow them.
        """
        real = os.stat

        def stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
            if dir_fd is None:
                self._note("status", path)
            return real(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)

        patch(os, "stat", stat)
        for supporters in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if real in supporters:
                supporters.add(os.stat)

    def _watch_links(self) -> None:
        """Notes the links that are read. Code that resolves a path opens the target, so the link shows nowhere else."""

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
        if name not in self._variables and name not in fingerprints.SHELL_VARIABLES:
            self._variables[name] = fingerprints.of_variable(name, self._environment)
            if self._from_forks and os.getpid() != self._pass:
                self._from_forks.write(os.fsencode(name) + b"\0")

    def _watch_environment(self) -> None:
        kind: Any = type(os.environ)
        real = kind.__getitem__

        @functools.wraps(real)
        def getitem(environ: Any, name: Any) -> Any:
            caller = sys._getframe(1)
            if caller.f_code.co_filename.startswith(PACKAGE) and caller.f_back:  # the wrapper that Dynamo can read
                caller = caller.f_back
            copying = caller.f_code.co_name in ("__iter__", "copy")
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


def _started_by_the_user(innermost: FrameType) -> bool:
    """Whether the user's code starts a program itself. Libraries run compilers and ask what machine this is."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(innermost))
    callers = (file for file in files if os.path.dirname(file) != _STANDARD and not file.startswith("<"))
    return is_users(next(callers, PACKAGE))


def _namespace(module: object) -> Mapping[str, Any]:
    """A module's `__dict__`, read without waking a lazy module."""
    try:
        return cast(Mapping[str, Any], object.__getattribute__(module, "__dict__"))
    except AttributeError:
        return {}


def _compile_user_code_afresh() -> None:
    """Makes imports of the user's code pass over .pyc files.

    A .pyc file hides an edit of the same size within the same second, and would litter the user's folders.
    """
    real = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = loader.get_filename(name)
        if in_library(path) or path.startswith(PACKAGE):
            return real(loader, name)
        return loader.source_to_code(loader.get_data(path), path)

    patch(SourceFileLoader, "get_code", get_code)
