"""Runs a command's Python code in this process, as the interpreter would have."""

import os
import runpy
import sys
from importlib import import_module
from types import ModuleType

from oomcheck.command import Command
from oomcheck.locations import in_library
from oomcheck.meta.call_sites import OUTERMOST
from oomcheck.patching import require
from oomcheck.tracing import instrument


def execute(command: Command, *, rewritten: bool = True) -> None:
    """`rewritten` lets the tracer hear of the main file's counters and loops."""
    sys.argv = [command.program, *command.arguments]
    first = os.path.dirname(os.path.realpath(command.target)) if command.kind == "file" else os.getcwd()
    sys.path[:] = [
        *[first] * (command.kind != "function"),
        *(entry for entry in sys.path if entry != os.getcwd() or in_library(entry)),
    ]
    sys.path[1:1] = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if command.kind == "module":
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]
    elif command.kind == "function":
        module, _, name = command.target.partition(":")
        code = require(import_module(module), name)()
        sys.exit(code if isinstance(code, int) else 0)
    else:
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = command.target
        with open(command.target, "rb") as file:
            source = file.read()
        path = command.target
        code = (
            instrument.compile_source(source, path) if rewritten else compile(source, path, "exec", dont_inherit=True)
        )
        exec(code, vars(main))


OUTERMOST.add(execute.__code__)
