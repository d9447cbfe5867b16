"""Keeps the user's code from changing files and from posting to the network. docs/scripts.md has the whole picture."""

from oomcheck.guard.guard import Guard
from oomcheck.guard.kinds import GuardKind, strongest_guard, why_no_guard
from oomcheck.guard.macos import wrap_command
from oomcheck.guard.supervisor import Supervisor

__all__ = ["Guard", "GuardKind", "Supervisor", "strongest_guard", "why_no_guard", "wrap_command"]
