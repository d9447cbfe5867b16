"""Whatever oomcheck could not observe, and had to take one way or another. `analysis/verdict.py` weighs them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple

# A guess that cannot move the figures by more than this share of the card is never a doubt.
TRIFLE = 0.01
MEASURE_IT = "Measure the job on a card with `oomcheck verify`."
"""The remedy where nothing that the user can tell oomcheck would settle a doubt."""
REHEARSE_ALL = "Run every step with `--rehearse all`."
KEEP_OFF_FIRST_CARD = 'Call `torch.cuda.set_device` before anything uses the GPU, and load with `map_location="cpu"`.'


class Direction(str, Enum):
    """Which way the figures are wrong if the guess is."""

    NEITHER = "neither"
    """The job, its config or a rule of PyTorch's says so, or it is the worst that the job is allowed to do."""
    SPOT_CHECKED = "spot-checked"
    """A part stands for the whole, and each check agreed. A disagreement is a doubt, or has more run."""
    OVER = "over"
    """The real run may need less. An overflow that rests on such a guess alone is no `oom`."""
    ESTIMATE = "estimate"
    """The figures are the low end of a known range, `most_bytes` wide. Between its ends a job is `tight`."""
    UNDER = "under"
    """The real run may need more. That is a doubt, unless the card has room for `most_bytes`."""
    EITHER = "either"
    """Both `over` and `under`."""


class Guess(NamedTuple):
    direction: Direction
    what: str
    """What was taken. One sentence, if it can be a doubt, since it may be the headline of a report."""
    remedy: str = ""
    """A sentence that says how to settle it."""
    line: str = ""
    """The `file:line` of the user's code that it is about."""
    key: str = ""
    """The config key that settles it."""
    most_bytes: int | None = None
    """The most that the real run can need beyond the figures, if that is known."""

    def __str__(self) -> str:
        return f"{self.what} {self.remedy}".rstrip()

    @property
    def may_overstate(self) -> bool:
        return self.direction in (Direction.OVER, Direction.EITHER)

    @property
    def may_understate(self) -> bool:
        """Whether the real run may need more than the figures, other than by an estimate's known range."""
        return self.direction in (Direction.UNDER, Direction.EITHER)

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> Guess:
        return cls(Direction(plain[0]), *plain[1:])


def stated(what: str, remedy: str = "", *, line: str = "", key: str = "") -> Guess:
    """A guess that follows the job's own word, or takes the worst that the job allows."""
    return Guess(Direction.NEITHER, what, remedy, line, key)


def spot_checked(what: str, remedy: str = "", *, line: str = "", key: str) -> Guess:
    """A guess that what was left out is like what was run, after checks that would have raised a doubt."""
    return Guess(Direction.SPOT_CHECKED, what, remedy, line, key)


def upper_bound(what: str, remedy: str = "", *, line: str = "", key: str = "") -> Guess:
    """A guess that can only overstate, perhaps beyond anything that the job does."""
    return Guess(Direction.OVER, what, remedy, line, key)


def estimate(what: str, most_bytes: int, remedy: str = "", *, key: str = "") -> Guess:
    """A guess that takes the low end of a known range."""
    return Guess(Direction.ESTIMATE, what, remedy, "", key, most_bytes)


def doubt(what: str, remedy: str, *, line: str = "", key: str = "") -> Guess:
    """A guess that can understate."""
    return Guess(Direction.UNDER, what, remedy, line, key)


def either_way(what: str, remedy: str, *, line: str = "", key: str = "") -> Guess:
    """A doubt that can overstate too."""
    return Guess(Direction.EITHER, what, remedy, line, key)


def distinct(guesses: Iterable[Guess]) -> list[Guess]:
    return list(dict.fromkeys(guesses))


def as_clause(sentence: str) -> str:
    """The sentence as it reads inside another. A name such as `NCCL` keeps its capital."""
    return sentence[0].lower() + sentence[1:] if sentence[1:2].islower() or sentence[1:2] == " " else sentence
