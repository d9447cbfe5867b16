"""How one pass treats the values that cannot be known, and which of them it has met."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Unknowns:
    flipped: frozenset[str] = frozenset()
    """The branches on an unknown value that go the other way. `values/choices.py` says how they are named."""
    least_sizes: bool = False
    """Whether each guess that can overstate takes its low end. Such a trace only tells if an overflow is sure."""
    literal_counts: bool = False
    """Whether sizes that depend on the inputs' values follow the stand-in values, and not their upper bound."""
    branches: dict[str, None] = field(default_factory=dict)
    """The lines that branched on an unknown value, the latest last."""
    tests_on_line: dict[str, list[int]] = field(default_factory=dict)
    visits: Counter[tuple[str, int]] = field(default_factory=Counter)
    """How often each branch has been met in each program."""
    guess_offset: int = 0
    """What is added to each integer that cannot be known, to see if that changes anything."""
    other_sides: tuple[frozenset[str], ...] = ()
    """Values of `flipped` under which other weights are trained. A loop should run an update with each."""
    bounds: dict[str, Any] = field(default_factory=dict)
    """The user's bounds on sizes that depend on values, by the end of a `file:line`."""
    draws_shape_batches: bool = False
    """Whether a draw may decide a size while a batch is made too. A survey of a loader sees those for itself."""
    guess_count: int = 0
    """How often an unknown value has been given a stand-in."""
    draw_count: int = 0
    """How many in `guess_count` were random draws of the user's own loop, whose values are real."""
    landed_in: int = -1
    """The program that followed the latest jump."""
    numbers_read: int = 0
    """How often an unknown number, or a choice among experts, has been read out of a tensor."""
    values_read: int = 0
    """How often the values of a tensor have been looked at, for whatever reason."""
    readings: list[Any] | None = None
    """While a script's model is traced: each value that it has read, as a `Reading`."""
    lengths_given: dict[int, Any] = field(default_factory=dict)
    """The symbolic lengths of that model's arguments, by their values."""
    steer: Callable[[str, bool], bool] | None = None
    """Decides a branch on an unknown value in the user's own loop. The loop that a config means has none."""
    marks_numbers: bool = True
    """Whether the user's own loop gets unknown numbers that notice a branch on them, and not plain ones."""
    tests_of_arrays: set[str] = field(default_factory=set)
    """The lines at which that loop asks whether any or all entries of a made-up array are set."""
    parsed: Any = None
    """The unknown integers whose types were last asked for, with the place that asked, until the next operator."""
    sizing_lines: set[str] = field(default_factory=set)
    """The lines that read an unknown integer which the user's loop then gave to an operator, perhaps as a size."""

    def bound_at(self, line: str) -> Any:
        """The user's bound for a `file:line`, or None."""
        path = "/" + line.replace("\\", "/")
        return next((bound for end, bound in self.bounds.items() if path.endswith("/" + end.lstrip("./"))), None)
