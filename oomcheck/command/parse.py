"""From a command line to a `Command`."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from oomcheck.command.accelerate_launch import accelerate
from oomcheck.command.command import Command, bad_command
from oomcheck.command.launchers import Launch, deepspeed, torchrun
from oomcheck.command.targets import Target, is_python, program_target, python_target
from oomcheck.command.trl_launch import trl_line
from oomcheck.command.words import command_words

if TYPE_CHECKING:
    from oomcheck.config.settings import Settings

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_TRANSPARENT = ("env", "nohup", "time", "exec")
# The program that each module is, when it is run with `python -m`.
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.launch": "accelerate-launch",
    "accelerate.commands.accelerate_cli": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}


def command_of(settings: "Settings") -> Command:
    assert settings.command is not None
    folder = settings.folder or os.getcwd()
    return parse_command(settings.command, folder, batch_size=settings.given_batch_size, cards=settings.gpu.count)


def parse_command(command: str | Sequence[str], folder: str, *, batch_size: int | None, cards: int | None) -> Command:
    """Works out what a command would run in `folder`, or raises InputError. It imports none of the user's libraries.

    `cards` is how many cards a machine has, for a launcher that starts one rank on each.
    """
    words = command_words(command, batch_size)
    assigned, rest = _take_assignments(words)
    environment = {**os.environ, **assigned}
    # Only the line's own variable counts: the machine that checks is seldom the one that trains.
    visible = len(re.findall(r"[^,\s]+", assigned.get("CUDA_VISIBLE_DEVICES", ""))) or None
    if assigned.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        raise bad_command("`CUDA_VISIBLE_DEVICES` hides every card from the script.", "Leave it out, or name a card.")
    cards = cards or visible or 1
    if os.path.basename(rest[0]) == "trl":
        rest = trl_line(rest[1:], folder, environment, cards) or rest
    launch = _read_launcher(rest, folder, environment, cards)
    target = _launched(launch, folder, environment) if launch else program_target(rest, folder, environment)
    return Command(
        words=tuple(words),
        environment=assigned,
        target=target.target,
        kind=target.kind,
        program=target.program,
        arguments=(*(launch.added if launch else ()), *target.arguments),
        launcher=launch.name if launch else None,
        ranks=launch.ranks if launch else 1,
        local_ranks=launch.local_ranks if launch else 1,
        launcher_arguments=launch.flags.words if launch else (),
        python_options=target.python_options,
        visible_cards=visible,
    )


def _take_assignments(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    assigned, rest = {}, list(words)
    while rest and (_ASSIGNMENT.match(rest[0]) or os.path.basename(rest[0]) in _TRANSPARENT):
        name, is_assignment, value = rest.pop(0).partition("=")
        if is_assignment:
            assigned[name] = value
        elif rest and rest[0].startswith("-"):
            raise bad_command(f"oomcheck cannot follow `{name} {rest[0]}`.", "Leave that option out.")
    if not rest:
        raise bad_command(
            "The command names no program.", "Give the line that starts training, such as `python train.py`."
        )
    return assigned, rest


def _read_launcher(words: Sequence[str], folder: str, environment: Mapping[str, str], cards: int) -> Launch | None:
    name, rest = os.path.basename(words[0]), words[1:]
    if is_python(name):
        target = python_target(rest, folder)
        name, rest = _MODULES.get(target.target, ""), target.arguments
    if name in ("torchrun", "torch.distributed.launch"):
        return torchrun(rest, cards, legacy=name != "torchrun")
    if name in ("deepspeed", "ds"):
        return deepspeed(rest, folder, cards)
    if name == "accelerate":
        if not rest or rest[0] != "launch":
            raise bad_command("`accelerate` runs a script only with `launch`.", "Give `accelerate launch train.py`.")
        name, rest = "accelerate-launch", rest[1:]
    return accelerate(rest, folder, environment, cards) if name == "accelerate-launch" else None


def _launched(launch: Launch, folder: str, environment: Mapping[str, str]) -> Target:
    values, words = launch.flags.values, launch.flags.rest
    if "m" in values or "module" in values:
        return python_target(["-m", *words], folder)
    is_script = words[0].endswith(".py") or os.path.exists(os.path.join(folder, words[0]))
    if is_script and "no_python" not in values:
        return python_target(words, folder)
    if os.path.basename(words[0]) == "trl" and (line := trl_line(words[1:], folder, {"HF_HOME": os.devnull}, 1)):
        words = tuple(line) if line[0] == "python" else words
    return program_target(words, folder, environment)
