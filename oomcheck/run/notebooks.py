"""Turns a notebook's cells into Python, through IPython's own transformer."""

import ast
import json
import os
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from oomcheck.command.command import bad_command

_INSTALLS = re.compile(
    r"^([ \t]*)[!%].*\b(pip3?|conda|mamba|apt|apt-get|uv)\b.*\b(\w*install|update|add)\b(.*\\\n)*.*", re.M
)
_AROUND_PYTHON = re.compile(r"\A\s*%%(time|timeit|capture|prun)\b.*|(?<![^\n])([ \t]*)%time ")
"""These magics would compile the code themselves, where the tracer could not hear of its loops."""
_SHOWN = "__shown__"


def cells(path: str, main: ModuleType) -> Iterator[tuple[bytes, str]]:
    """The source of each code cell, with a file that holds it. The file's name says which cell it is."""
    texts, shell = _code_cells(path), _shell(main)
    vars(main)[_SHOWN] = {}
    for number, text in enumerate(texts, 1):
        text = _INSTALLS.sub(_without_installs, text)
        text = _AROUND_PYTHON.sub(lambda found: "pass" if found[1] else found[2], text)
        blank = len(text) - len(text.lstrip("\n"))  # IPython drops such lines
        source = _keeping_last_value("\n" * blank + shell.transform_cell(text)).encode()
        with open(name := f"{path} cell {number}", "wb") as file:  # the guard keeps it in scratch
            file.write(source)
        yield source, name


def _without_installs(line: re.Match[str]) -> str:
    """What is left of a line that installs: the other commands that it chains, or else `pass`."""
    commands = line[0].replace("\\\n", " ").lstrip()[1:].split("&&")
    others = [each for each in commands if not _INSTALLS.match(f"!{each}")]
    return f"{line[1]}!{' && '.join(others)}" if others else f"{line[1]}pass"


def _code_cells(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            return ["".join(cell["source"]) for cell in json.load(file)["cells"] if cell["cell_type"] == "code"]
    except (ValueError, KeyError, TypeError) as error:
        remedy = "Open it in Jupyter and save it again."
        raise bad_command(f"{path} is not a notebook of format 4 ({type(error).__name__}: {error}).", remedy) from None


def _shell(main: ModuleType) -> Any:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    os.environ["MPLBACKEND"] = "agg"
    shell: Any = InteractiveShell.instance(user_module=main, config=Config(HistoryManager={"enabled": False}))
    shell.system = shell.system_raw  # with no terminal of its own, so that the output is held back
    shell.register_magic_function(lambda line: None, magic_name="matplotlib")
    return shell


def _keeping_last_value(source: str) -> str:
    """A cell's source, changed to keep the value that it shows, and so any tensor in that, as Jupyter does."""
    try:
        last = ast.parse(source).body[-1:]
    except SyntaxError:  # it is reported with its cell when that is compiled
        return source
    if not last or not isinstance(last[0], ast.Expr) or last[0].col_offset or source.rstrip().endswith(";"):
        return source
    lines = source.split("\n")
    lines[last[0].lineno - 1] = f"{_SHOWN}[len({_SHOWN})] = {lines[last[0].lineno - 1]}"
    return "\n".join(lines)
