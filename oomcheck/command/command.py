"""A command line as plain data."""

from dataclasses import dataclass
from typing import Literal

from oomcheck.errors import InputError

TargetKind = Literal["file", "module", "function"]


@dataclass(frozen=True)
class Command:
    """What rank 0 of a command runs."""

    words: tuple[str, ...]  # the whole line, with the batch size filled in
    environment: dict[str, str]  # from leading NAME=value
    target: str  # an absolute path, a module's name, or a console script's "module:function"
    kind: TargetKind
    program: str  # sys.argv[0]; for a module it is "-m", until `runpy` puts the module's file there
    arguments: tuple[str, ...]  # sys.argv[1:]
    launcher: str | None = None  # "torchrun", "accelerate" or "deepspeed"
    ranks: int = 1
    local_ranks: int = 1
    launcher_arguments: tuple[str, ...] = ()
    python_options: tuple[str, ...] = ()  # each as one word, such as "-O" or "-Wignore"
    visible_cards: int | None = None  # how many the line's own CUDA_VISIBLE_DEVICES names


def bad_command(problem: str, remedy: str) -> InputError:
    """The error for a command that cannot be checked."""
    return InputError(problem, remedy, key="command")
