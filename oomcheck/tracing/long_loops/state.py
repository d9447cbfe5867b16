"""What one pass knows of the loops that it ends early."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class LongLoops:
    rounds: int = 0
    """How many rounds the first such loop runs. With 0, every loop runs whole."""
    spread: bool = False
    """Whether a `range` gives those rounds numbers from its whole length, and not its first ones."""
    rounds_run: dict[Any, int] = field(default_factory=dict)
    """The rounds that a loop runs, by the expression of its true count. A script starts afresh in each step."""
    lines: dict[str, None] = field(default_factory=dict)
    stand_for: dict[Any, Any] = field(default_factory=dict)
    """For each allocation of one round in the middle, the number of rounds that were skipped."""
    numbers: list[float] = field(default_factory=list)
    """The lengths of lists and the compared numbers that the job has read after such a loop."""
    irregular: bool = False
    """Whether a skipped round may differ from those that ran."""
