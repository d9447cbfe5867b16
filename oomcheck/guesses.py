"""Whatever oomcheck could not observe, and had to take one way or another. `analysis/verdict.py` weighs them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

# A guess that cannot move the figures by more than this share of the card is never a doubt.
TRIFLE = 0.01


class Direction(str, Enum):
    """Which way the figures are wrong if the guess is."""

    NEITHER = "neither"
    """The job, its config or a rule of PyTorch's says so, or it is the worst that the job is allowed to do."""
    OVER = "over"
    """The real run may need less. An overflow that rests on such a guess alone is no `oom`."""
    BOUNDED = "bounded"
    """The real run may need more, by at most `most_bytes`."""
    EITHER = "either"
    """The real run may need less, or more by at most `most_bytes`."""
    UNDER = "under"
    """The real run may need more, and nothing says how much. This is a doubt."""


@dataclass(frozen=True)
class Guess:
    direction: Direction
    what: str
    """Whole sentences that say what was taken."""
    remedy: str = ""
    """A sentence that says how to settle it."""
    line: str = ""
    """The `file:line` of the user's code that it is about."""
    key: str = ""
    """The config key that settles it."""
    most_bytes: int | None = None

    def __str__(self) -> str:
        return f"{self.what} {self.remedy}".rstrip()

    @property
    def may_overstate(self) -> bool:
        return self.direction in (Direction.OVER, Direction.EITHER)


def stated(what: str, remedy: str = "", *, line: str = "", key: str = "") -> Guess:
    """A guess that follows the job's own word, or takes the worst that the job allows."""
    return Guess(Direction.NEITHER, what, remedy, line, key)


def upper_bound(what: str, remedy: str = "", *, line: str = "", key: str = "") -> Guess:
    """A guess that can only overstate, perhaps beyond anything that the job does."""
    return Guess(Direction.OVER, what, remedy, line, key)


def doubt(what: str, remedy: str = "", *, line: str = "", key: str = "") -> Guess:
    """A guess that can understate without a bound."""
    return Guess(Direction.UNDER, what, remedy, line, key)


def distinct(guesses: Iterable[Guess]) -> list[Guess]:
    return list(dict.fromkeys(guesses))
