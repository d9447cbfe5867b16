"""A command line as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from oomcheck.errors import InputError

TargetKind = Literal["file", "module", "function", "code", "notebook", "program"]
_IDLE_OPTIONS = frozenset({"-u", "-B"})
"""A pass holds the output back and writes no bytecode, so these change nothing."""

MOST_TRAININGS = 16
"""Of one command. Each is traced after those before it have run again, so the time grows with the square."""


@dataclass(frozen=True)
class Command:
    target: str
    """An absolute path, a module's name, a console script's `module:function`, Python code, or any other program."""
    kind: TargetKind
    program: str
    """`sys.argv[0]`. For a module it is `-m`, until `runpy` puts the module's file there."""
    arguments: tuple[str, ...] = ()
    python_options: tuple[str, ...] = ()
    """The interpreter's options, each as one word, such as `-O` or `-Wignore`."""
    environment: dict[str, str] = field(default_factory=dict)
    """The variables that leading `NAME=value` words set."""

    @property
    def needs_own_process(self) -> bool:
        """Whether an interpreter that is already running cannot run this command."""
        return self.kind == "program" or not _IDLE_OPTIONS.issuperset(self.python_options)

    @property
    def words(self) -> list[str]:
        """What follows `python` and its options, or the whole line of another program."""
        if self.kind in ("module", "code"):
            return [self.program, self.target, *self.arguments]
        return [self.program, *self.arguments]


def bad_command(problem: str, remedy: str) -> InputError:
    """The error for a command that cannot be checked."""
    return InputError(problem, remedy, key="command")


def every_card(what: str) -> InputError:
    """The error for a command that uses every card of a machine which nobody has described."""
    return InputError(
        f"{what} takes every card of the machine, and their number is not known",
        "Give it as in `--gpu 8xh100`, or set `gpu.count`.",
        key="gpu.count",
    )
