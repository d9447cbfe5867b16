"""What a command line means: which Python code it runs, with which arguments, on how many ranks."""

from oomcheck.command.command import Command, TargetKind
from oomcheck.command.environment import rank_environment
from oomcheck.command.parse import command_of, parse_command

__all__ = ["Command", "TargetKind", "command_of", "parse_command", "rank_environment"]
