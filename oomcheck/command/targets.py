"""Finds the Python code that a command's first words name."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import NamedTuple

from oomcheck.command.command import TargetKind, bad_command

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_PYTHON_SWITCHES = "bBdEiIOPqRsSuvx"
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "fish", "csh", "tcsh", "source", ".", "sbatch", "make")
_WRAPPERS = ("srun", "mpirun", "mpiexec", "uv", "poetry", "pdm", "pipenv", "pixi", "conda", "docker", "sudo")
_FORMS = "`python FILE`, `python -m MODULE` or a Python console script, alone or under a launcher"


class Target(NamedTuple):
    """Python code to run, as `Command` describes it."""

    target: str
    kind: TargetKind
    program: str
    arguments: tuple[str, ...]
    python_options: tuple[str, ...] = ()


def is_python(word: str) -> bool:
    """Whether a word names a Python interpreter."""
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def python_target(words: Sequence[str], folder: str) -> Target:
    """Reads the words after `python`."""
    options, rest = list[str](), list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        letters = word[1:].lstrip(_PYTHON_SWITCHES)
        options += [f"-{letter}" for letter in word[1 : len(word) - len(letters)]]
        if word == "-" or letters.startswith("c"):
            raise bad_command(f"`python {word}` names no script.", "Put the code in a file, and give `python FILE`.")
        if not letters:
            continue
        if letters[0] not in "mWX":
            raise bad_command(f"`{word}` is not an option with which Python runs a script.", "Leave it out.")
        if not (value := letters[1:] or (rest.pop(0) if rest else "")):
            raise bad_command(f"`{word}` lacks its value.", f"Give {_FORMS}.")
        if letters[0] == "m":
            if not all(part.replace("-", "_").isidentifier() for part in value.split(".")) or value.endswith(".py"):
                raise bad_command(
                    f"`{value}` is not a module's name.", "Write it with dots and no `.py`, or drop `-m`."
                )
            return Target(value, "module", "-m", tuple(rest), tuple(options))
        options.append(f"-{letters[0]}{value}")
    if not rest:
        raise bad_command("Python is given no script.", f"Give {_FORMS}.")
    path = _existing_script(rest[0], folder)
    if _is_shell_script(path):
        raise _shell_script(rest[0])
    return Target(path, "file", rest[0], tuple(rest[1:]), tuple(options))


def program_target(words: Sequence[str], folder: str, environment: Mapping[str, str]) -> Target:
    """Reads a command that is run as it stands: Python, a Python file or a console script."""
    word, name = words[0], os.path.basename(words[0])
    if is_python(word):
        return python_target(words[1:], folder)
    if name in _SHELLS or name.endswith((".sh", ".bash", ".slurm", ".sbatch")):
        raise _shell_script(
            next((later for later in words[1:] if not later.startswith("-")), word) if name in _SHELLS else word
        )
    if name in _WRAPPERS:
        remedy = (
            "Run oomcheck in that environment, and give only the Python command. For several ranks, use `torchrun`."
        )
        raise bad_command(f"oomcheck cannot follow `{name}`.", remedy)
    if name.endswith(".py") and ("/" in word or os.path.exists(os.path.join(folder, word))):
        return python_target(words, folder)
    search = os.pathsep.join([os.path.dirname(sys.executable), environment.get("PATH", "")])
    path = _existing_script(word, folder) if "/" in word else shutil.which(word, path=search)
    scripts = metadata.entry_points(group="console_scripts")
    if "/" not in word or os.path.dirname(path or "") == os.path.dirname(sys.executable):
        for entry in scripts.select(name=name):
            return Target(f"{entry.module}:{entry.attr}", "function", path or word, tuple(words[1:]))
    if path is None:
        if name.endswith(".py"):
            return python_target(words, folder)
        near = _suggest(name, {*scripts.names, "python", "torchrun", "accelerate", "deepspeed"})
        raise bad_command(
            f"There is no program `{word}` in this environment.", near or f"Install it, or give {_FORMS}."
        )
    if _is_shell_script(path):
        raise _shell_script(word)
    if "python" not in _shebang(path):
        raise bad_command(f"`{word}` is not a Python program.", f"Give {_FORMS}.")
    return Target(path, "file", word if "/" in word else path, tuple(words[1:]))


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
    from oomcheck.config.suggest import suggest  # Its package loads pydantic, which a good command does not need.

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


def _is_shell_script(path: str) -> bool:
    return path.endswith(".sh") or any(os.path.basename(word) in _SHELLS for word in _shebang(path)[2:].split())


def _shell_script(word: str) -> Exception:
    remedy = "Give its Python line instead, such as `python train.py --lr 3e-4`, with any `NAME=value` before it."
    return bad_command(f"`{word}` is a shell script, which oomcheck cannot trace.", remedy)
