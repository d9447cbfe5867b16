"""The jobs that a command line names: config files, or after `--` the command that trains."""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from oomcheck.errors import InputError

_MARK = "\0"
"""Starts the one argument that holds the words after `--`. No real argument can hold it."""
COMMANDS = ("run", "explain", "sweep", "verify")


class Job(NamedTuple):
    name: str
    source: str | dict[str, Any]
    """What `oomcheck.check` takes."""


def with_command_as_one(arguments: Sequence[str]) -> list[str]:
    """Folds the words after `--` into one argument. Config files after it stay files, as they are for any program."""
    if "--" not in arguments or arguments[0] not in COMMANDS:
        return list(arguments)
    at = arguments.index("--")
    words = arguments[at + 1 :]
    if not words or _are_configs(words):
        return list(arguments)
    return [*arguments[:at], _MARK + _MARK.join(words)]


def _are_configs(words: Sequence[str]) -> bool:
    return all(word.lower().endswith((".yaml", ".yml", ".json")) and " " not in word.strip() for word in words)


def job_of(argument: str) -> Job:
    if argument.startswith(_MARK):
        words = argument.split(_MARK)[1:]
        return Job(
            words[0] if len(words) == 1 else shlex.join(words), {"command": words if len(words) > 1 else words[0]}
        )
    if argument.endswith(".py"):
        remedy = (
            "To check a script, give its command after --, as in `oomcheck run --gpu h100 -- python "
            f"{shlex.quote(argument)}`."
        )
        raise InputError("this is a script, and not a config", remedy, file=argument)
    return Job(argument, argument)
