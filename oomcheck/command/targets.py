"""Finds the code that a command's first words name."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence

from oomcheck.command.command import Command, bad_command
from oomcheck.command.stand_ins import ELSEWHERE, STAND_INS, acts_elsewhere
from oomcheck.suggest import suggest

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_PYTHON_SWITCHES = "bBdEiIOPqRsSuvx"
_WITHOUT_HOOK = "EIS"
"""With these a Python would not hear of the check, so they are left out."""
_RUNNERS = {".sh": "bash", ".bash": "bash", ".slurm": "sbatch", ".sbatch": "sbatch"}
_FORMS = "`python FILE` or `python -m MODULE`"


def is_python(word: str) -> bool:
    """Whether a word names a Python interpreter."""
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def python_target(words: Sequence[str], folder: str) -> Command:
    """Reads the words after `python`."""
    options, rest = list[str](), list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        letters = word[1:].lstrip(_PYTHON_SWITCHES)
        options += [f"-{letter}" for letter in word[1 : len(word) - len(letters)] if letter not in _WITHOUT_HOOK]
        if word == "-":
            raise bad_command("`python -` names no script.", "Put the code in a file, and give `python FILE`.")
        if not letters:
            continue
        if letters[0] not in "cmWX":
            raise bad_command(f"`{word}` is not an option with which Python runs a script.", "Leave it out.")
        if not (value := letters[1:] or (rest.pop(0) if rest else "")):
            raise bad_command(f"`{word}` lacks its value.", f"Give {_FORMS}.")
        if letters[0] == "c":
            return Command(value, "code", "-c", tuple(rest), tuple(options))
        if letters[0] == "m":
            if not all(part.replace("-", "_").isidentifier() for part in value.split(".")) or value.endswith(".py"):
                raise bad_command(
                    f"`{value}` is not a module's name.", "Write it with dots and no `.py`, or drop `-m`."
                )
            return Command(value, "module", "-m", tuple(rest), tuple(options))
        options.append(f"-{letters[0]}{value}")
    if not rest:
        raise bad_command("Python is given no script.", f"Give {_FORMS}.")
    path = _existing_script(rest[0], folder)
    if runner := _RUNNERS.get(os.path.splitext(path)[1]):
        raise bad_command(f"`{rest[0]}` is a shell script.", f"Give `{runner} {rest[0]}`.")
    return Command(path, "notebook" if path.endswith(".ipynb") else "file", rest[0], tuple(rest[1:]), tuple(options))


def program_target(words: Sequence[str], folder: str, environment: Mapping[str, str]) -> Command:
    """Reads a command that is run as it stands."""
    word, name, arguments = words[0], os.path.basename(words[0]), tuple(words[1:])
    if is_python(word):
        return python_target(arguments, folder)
    if name in ELSEWHERE:
        raise acts_elsewhere(name)
    if name in STAND_INS:
        return Command(name, "program", name, arguments)
    if word in ("source", "."):
        return Command("bash", "program", "bash", arguments)
    search = os.pathsep.join([os.path.dirname(sys.executable), environment.get("PATH", "")])
    path = _existing_script(word, folder) if "/" in word else shutil.which(word, path=search)
    if name.endswith((".py", ".ipynb")) and (path is None or os.path.exists(os.path.join(folder, word))):
        return python_target(words, folder)
    if path is None and (runner := _RUNNERS.get(os.path.splitext(name)[1])):
        _existing_script(word, folder)
        return Command(runner, "program", runner, tuple(words))
    from importlib import metadata  # slow to import, and a plain `python` needs none

    scripts = metadata.entry_points(group="console_scripts")
    if "/" not in word or os.path.dirname(path or "") == os.path.dirname(sys.executable):
        for entry in scripts.select(name=name):
            return Command(f"{entry.module}:{entry.attr}", "function", path or word, arguments)
    if path is None:
        near = _suggest(name, {*scripts.names, "python", "bash", *STAND_INS})
        raise bad_command(f"There is no program `{word}` in this environment.", near or "Install it.")
    if "python" in _shebang(path) and ("/" in word or os.path.dirname(path) == os.path.dirname(sys.executable)):
        return Command(path, "file", word if "/" in word else path, arguments)
    if not os.access(path, os.X_OK):
        return Command("bash", "program", "bash", tuple(words))
    return Command(word, "program", word, arguments)


def _existing_script(word: str, folder: str) -> str:
    path = os.path.abspath(os.path.join(folder, word))
    if os.path.isfile(path) or os.path.isfile(os.path.join(path, "__main__.py")):
        return path
    if os.path.isdir(path):
        raise bad_command(f"`{word}` is a folder with no `__main__.py`.", "Name the script in it.")
    parent = os.path.dirname(path)
    near = _suggest(os.path.basename(path), set(os.listdir(parent))) if os.access(parent + "/.", os.R_OK) else ""
    raise bad_command(f"There is no script `{word}`.", near or f"A relative path starts at {os.path.abspath(folder)}.")


def _suggest(name: str, known: set[str]) -> str:
    """Names a near name if there is one. A list of all files or programs would not help."""
    text = suggest(name, sorted(known))
    return text if text.startswith("Did you mean") else ""


def _shebang(path: str) -> str:
    """The `#!` line of a file. pip wraps a long path to Python in `sh` and an `exec`, so then it is the second."""
    try:
        with open(path, "rb") as file:
            first, second = (file.readline(1024).decode(errors="replace") for _ in range(2))
    except OSError:
        return ""
    return "" if not first.startswith("#!") else second if second.startswith("'''exec'") else first
