"""The jobs that a command line names: config files, or after `--` the command that trains."""

import os
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from oomcheck.errors import InputError

_MARK = "\0"
"""Starts the one argument that holds the words after `--`. No real argument can hold it."""
COMMANDS = ("run", "fit", "explain", "sweep", "verify", "init")
_VERBS = ("launch", "train", "sft", "dpo")
_PROGRAM = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|trl|llamafactory-cli|axolotl")


class Job(NamedTuple):
    name: str
    source: str | dict[str, Any]
    """What `oomcheck.check` takes."""

    @property
    def is_command(self) -> bool:
        return not isinstance(self.source, str)

    @property
    def files(self) -> list[str]:
        """The words that may name a file that the job reads."""
        if isinstance(self.source, str):
            return [self.source]
        command = self.source["command"]
        words = command.split() if isinstance(command, str) else command
        return [path for word in words if os.path.isfile(path := word.rpartition("=")[2])]


def with_command_as_one(arguments: Sequence[str]) -> list[str]:
    """Folds the words after `--` into one argument. Config files after it stay files, as they are for any program."""
    if not arguments or arguments[0] not in COMMANDS:
        return list(arguments)
    if "--" not in arguments:
        _refuse_bare_command(arguments)
        return list(arguments)
    at = arguments.index("--")
    words = arguments[at + 1 :]
    if not words or _are_configs(words):
        return list(arguments)
    return [*arguments[:at], _MARK + _MARK.join(words)]


def _refuse_bare_command(arguments: Sequence[str]) -> None:
    """Otherwise the script's own flags would be reported as unknown ones of ours."""
    for at, (word, following) in enumerate(pairwise(arguments)):
        runs = following.endswith(".py") or following.startswith(("-m", "--nproc", "--num_")) or following in _VERBS
        if _PROGRAM.fullmatch(word) and runs and not os.path.isfile(word):
            line = shlex.join(["oomcheck", *arguments[:at], "--", *arguments[at:]])
            raise InputError("a command must come after --", f"Write `{line}`.")


def _are_configs(words: Sequence[str]) -> bool:
    """A word with a space in it is a whole command, such as `trl sft --config a.yaml`, unless it names a file."""
    named = all(word.lower().endswith((".yaml", ".yml", ".json")) for word in words)
    return named and all(" " not in word.strip() or os.path.isfile(word) for word in words)


def words_of(argument: str) -> list[str]:
    """Empty unless the argument is a folded command."""
    return argument.split(_MARK)[1:]


def job_of(argument: str) -> Job:
    if words := words_of(argument):
        return Job(
            words[0] if len(words) == 1 else shlex.join(words), {"command": words if len(words) > 1 else words[0]}
        )
    return Job(argument, argument)
