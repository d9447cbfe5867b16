"""Runs a command: its Python code in this process, as the interpreter would have, and anything else as a child."""

import os
import runpy
import subprocess
import sys
from importlib import import_module
from types import CodeType, ModuleType

from oomcheck.command import Command
from oomcheck.integrations import launchers
from oomcheck.locations import in_library
from oomcheck.meta.call_sites import OUTERMOST
from oomcheck.patching import require
from oomcheck.run import notebooks
from oomcheck.tracing import instrument

_AS_MODULES = {
    "torch.distributed.run": "torch.distributed.run:main",
    "accelerate.commands.launch": "accelerate.commands.launch:main",
    "deepspeed.launcher.runner": "deepspeed.launcher.runner:main",
}
"""Run as `__main__`, a launcher would be a second copy of its module, with none of the stand-ins."""


class Executor:
    def __init__(self, *, rewritten: bool = True) -> None:
        """`rewritten` lets the tracer hear of the main file's counters and loops."""
        self._rewritten = rewritten
        self._path = [entry for entry in sys.path if entry not in ("", os.getcwd()) or in_library(entry)]
        launchers.install(self.execute)

    def execute(self, command: Command) -> None:
        """Runs a command, and returns or raises as its code does.

        A launcher comes back here with its rank's command.
        """
        if command.needs_own_process:
            python = [] if command.kind == "program" else [sys.executable, *command.python_options]
            sys.exit(subprocess.run([*python, *command.words]).returncode)
        if command.kind == "notebook":
            os.chdir(os.path.dirname(command.target))
        sys.argv = [command.program, *command.arguments]
        first = os.path.dirname(os.path.realpath(command.target)) if command.kind == "file" else os.getcwd()
        given = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        sys.path[:] = [*given, *self._path]
        if command.kind != "function":
            sys.path.insert(0, first)
        if command.kind == "function" or command.target in _AS_MODULES:
            module, _, name = _AS_MODULES.get(command.target, command.target).partition(":")
            status = require(import_module(module), name)()
            sys.exit(status if isinstance(status, int) else 0)
        main = sys.modules["__main__"] = ModuleType("__main__")
        if command.kind == "module":
            runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]
        elif command.kind == "code":
            exec(self._compile(os.fsencode(command.target), "<string>"), vars(main))
        elif command.kind == "notebook":
            for source, path in notebooks.cells(command.target, main):
                exec(self._compile(source, path), vars(main))
        else:
            main.__file__ = (
                os.path.join(command.target, "__main__.py") if os.path.isdir(command.target) else command.target
            )
            with open(main.__file__, "rb") as file:
                source = file.read()
            exec(self._compile(source, main.__file__), vars(main))

    def _compile(self, source: bytes, path: str) -> CodeType:
        if self._rewritten and not path.startswith("<"):
            return instrument.compile_source(source, path)
        return compile(source, path, "exec", dont_inherit=True)


OUTERMOST.append(Executor.execute.__code__)
