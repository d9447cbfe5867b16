"""What a command line means: which code it runs, with which arguments. Only the standard library is imported."""

from oomcheck.command.command import Command, TargetKind
from oomcheck.command.parse import parse_command

__all__ = ["Command", "TargetKind", "parse_command"]
