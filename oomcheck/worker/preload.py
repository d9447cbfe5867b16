"""Imports large libraries in the worker, so that each pass need not. None of the user's code runs here."""

import ast
import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

from oomcheck.locations import in_library
from oomcheck.worker.fingerprints import names_in

LIBRARIES = frozenset({
    "accelerate", "datasets", "diffusers", "lightning", "pandas", "peft", "pytorch_lightning", "scipy", "sklearn",
    "sympy", "timm", "torch", "torchaudio", "torchmetrics", "torchvision", "transformers", "trl",
})  # fmt: skip
"""Libraries that are slow to import, and known to start no process and to write no file as they are imported."""
_PREPARES_IMPORTS = ("environ", "putenv", "dotenv", "sys.path", "sys.modules")


def import_libraries(names: Iterable[str]) -> None:
    """Imports those of the names that belong to `LIBRARIES`.

    A name is a module, or `module:attribute` for a library that imports its parts on first use.
    """
    wanted = [name for name in names if name not in sys.modules and name.replace(":", ".").split(".")[0] in LIBRARIES]
    if not wanted:
        return
    gc.disable()  # imports make a great many objects and no garbage
    for name in wanted:
        module, _, attribute = name.partition(":")
        # The pass meets the same error, and can name the line that caused it.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            imported = import_module(module)
            if attribute and not hasattr(imported, attribute):
                import_module(f"{module}.{attribute}")
    gc.freeze()
    gc.enable()


def hides_a_library(file: str) -> bool:
    """Whether a module beside this file has the name of an installed one, which importing ahead would find instead."""
    folder, libraries = os.path.dirname(file), [entry for entry in sys.path if in_library(entry)]
    modules = [
        name.removesuffix(".py")
        for name in names_in(folder)
        if name.endswith(".py") or os.path.exists(os.path.join(folder, name, "__init__.py"))
    ]
    return not in_library(file) and any(PathFinder.find_spec(name, libraries) for name in modules)


def leading_imports(file: str) -> list[str]:
    """What a file and its neighbours import at their top level, up to the first line that may prepare for an import."""
    names: list[str] = []
    for name in _imports(Path(file), set()):
        if name is None:
            break
        names.append(name)
    return names


def _imports(path: Path, seen: set[Path]) -> Iterator[str | None]:
    """Yields what a file imports at its top level, and None where it changes the environment or the search path."""
    seen.add(path)
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return
    for statement in statements:
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            names = [] if statement.level else [f"{statement.module}:{alias.name}" for alias in statement.names]
        else:
            runs_now = not isinstance(statement, ast.FunctionDef | ast.ClassDef)
            if runs_now and any(word in ast.unparse(statement) for word in _PREPARES_IMPORTS):
                yield None
            continue
        for name in names:
            neighbour = path.parent / f"{name.partition(':')[0].replace('.', '/')}.py"
            if not neighbour.is_file():
                yield name
            elif neighbour not in seen:
                yield from _imports(neighbour, seen)
