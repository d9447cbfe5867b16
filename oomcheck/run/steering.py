"""Decides the branches that a script's own loop makes on values which cannot be known, the time of day among them.

A branch takes the side that the made-up value gives it, except once, when it takes the other. If training ends right
after one, another pass holds that branch to its other side, so that the whole run is seen as well as its early end.
So it does where taking the other side once may not show all that this leads to.
"""

import functools
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from oomcheck.guesses import Guess, stated
from oomcheck.locations import is_users
from oomcheck.meta.call_sites import asked_by_user
from oomcheck.meta.state import Tracing, slot
from oomcheck.meta.values.choices import line_of
from oomcheck.meta.values.numbers import UnknownFloat, UnknownInteger
from oomcheck.patching import patch
from oomcheck.run.branch_sources import has_no_code, is_check, may_do_more_later, only_makes_text, raising_side

_WARM_UP = 2
"""After so many updates the optimizer has its state."""
_TICK = 1e-6
"""Seconds from one look at the clock to the next, so that no difference is zero."""


@dataclass
class _Branch:
    outcomes: set[bool] = field(default_factory=set)
    visits: int = 0
    turned_to: bool | None = None


class Steering:
    def __init__(self, tracing: Tracing, held: Mapping[str, bool], updates: Callable[[], int]) -> None:
        self._tracing, self._held, self._updates = tracing, held, updates
        self._branches: dict[str, _Branch] = {}
        self._recent: dict[str, bool] = {}
        """The outcomes since the latest backward pass, the latest last."""
        self._is_released = self._ran_out = False
        self.turned: tuple[str, bool] | None = None
        """The latest branch that was made to take its other side, until training has gone on for a while."""
        self._turned_at = 0

    def decide(self, name: str, usual: bool) -> bool:
        """The side that a branch takes this time. `usual` is the side that the made-up value gives."""
        if not self._tracing.started or self._tracing.decoding or not asked_by_user():
            return usual
        branch, outcome = self._branches.setdefault(name, _Branch()), usual
        branch.visits += 1
        if name in self._held:
            outcome = self._held[name] != (self._is_released and not is_check(name))
        elif branch.visits > 1 and branch.turned_to is None and self._updates() >= _WARM_UP and not is_check(name):
            outcome = branch.turned_to = not usual
            self.turned, self._turned_at = (name, outcome), self._updates()
        branch.outcomes.add(outcome)
        self._recent.pop(name, None)
        self._recent[name], self._ran_out = outcome, False
        return outcome

    def training_goes_on(self) -> None:
        self._recent.clear()
        if self._updates() > self._turned_at + 1:
            self.turned = None

    def loop_ends(self, *, is_exhausted: bool) -> None:
        """A loop that held steps has ended. If the outermost ran out of items, nothing stopped the training early."""
        self._ran_out = is_exhausted

    def release(self) -> None:
        """Lets each held branch take the side that ends the run."""
        self._is_released = True

    @property
    def latest(self) -> tuple[str, bool] | None:
        return next(reversed(self._recent.items()), None)

    def to_hold(self) -> dict[str, bool]:
        """The sides that another pass should take throughout: to put an early end off, or because they never ran."""
        wanted = {}
        for name, branch in self._branches.items():
            if name in self._held or only_makes_text(name):
                continue
            if is_check(name):
                if raising_side(name) in branch.outcomes:  # the script caught that, as it does an early stop
                    wanted[name] = not raising_side(name)
            elif name in self._recent and not self._ran_out:
                wanted[name] = not self._recent[name]
            elif len(branch.outcomes) == 1 and not has_no_code(name, other := True not in branch.outcomes):
                wanted[name] = other
        return wanted

    def to_repeat(self) -> dict[str, bool]:
        """The sides that were taken once, and that another pass should take each time."""
        turned = ((name, each.turned_to) for name, each in self._branches.items() if each.turned_to is not None)
        return {
            name: side
            for name, side in turned
            if (self._ran_out or name not in self._recent)
            and may_do_more_later(name, side)
            and not only_makes_text(name)
        }

    def guesses(self) -> Iterator[Guess]:
        for line in dict.fromkeys(line_of(name) for name in self._branches if not is_check(name)):
            yield stated(f"The loop at {line} branches on a value, so each side was traced.", line=line)


def _clock(real: Callable[[], float], unknown: type = UnknownFloat, ticks: int = 1) -> Callable[[], float]:
    """Wraps a clock so that for the user's code only sleep moves it, and no verdict follows the machine's speed."""

    @functools.wraps(real)
    def read() -> Any:
        tracing = slot.tracing
        if tracing is None or not is_users(sys._getframe(1).f_code.co_filename):
            return real()
        tracing.kept["seconds"] = seconds = tracing.kept.get("seconds", 0) + _TICK
        now = tracing.kept.setdefault(real, real()) + (seconds if ticks == 1 else round(seconds * ticks))
        return unknown(now) if tracing.started and tracing.unknowns.marks_numbers and tracing.is_steered else now

    return read


def _sleep(seconds: float, real: Callable[[float], None] = time.sleep) -> None:
    if slot.tracing and is_users(sys._getframe(1).f_code.co_filename):
        slot.tracing.kept["seconds"] = slot.tracing.kept.get("seconds", 0) + seconds
    real(seconds)


def install() -> None:
    for name in ("time", "monotonic", "perf_counter"):
        patch(time, name, _clock(getattr(time, name)))
        patch(time, f"{name}_ns", _clock(getattr(time, f"{name}_ns"), UnknownInteger, 10**9))
    patch(timeit, "default_timer", time.perf_counter)
    patch(time, "sleep", _sleep)
