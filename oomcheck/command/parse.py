"""From a command line to a `Command`."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from oomcheck.command.command import Command, bad_command
from oomcheck.command.targets import program_target
from oomcheck.command.words import command_words

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_TRANSPARENT = ("env", "nohup", "time", "exec")


def parse_command(command: str | Sequence[str], folder: str, *, batch_size: int | None) -> Command:
    """Works out what a command would start in `folder`, or raises InputError."""
    assigned, rest = _take_assignments(command_words(command, batch_size))
    if assigned.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        raise bad_command("`CUDA_VISIBLE_DEVICES` hides every card from the script.", "Leave it out, or name a card.")
    return replace(program_target(rest, folder, {**os.environ, **assigned}), environment=assigned)


def _take_assignments(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Splits off the leading `NAME=value` words, and drops wrappers such as `env` and `nohup`."""
    assigned, rest = {}, list(words)
    while rest and (_ASSIGNMENT.match(rest[0]) or os.path.basename(rest[0]) in _TRANSPARENT):
        name, is_assignment, value = rest[0].partition("=")
        if is_assignment:
            assigned[name] = value
        elif rest[1:] and rest[1].startswith("-"):  # only that program knows its options
            break
        del rest[0]
    if not rest:
        raise bad_command(
            "The command names no program.", "Give the line that starts training, such as `python train.py`."
        )
    return assigned, rest
