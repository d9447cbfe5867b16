"""Decides the branches that a script's own loop makes on values which cannot be known, the time of day among them.

A branch takes the side that the made-up value gives it, except once, when it takes the other. If a training loop ends
early after one, another pass holds that branch to its other side, so that the whole run is seen as well as that end.
So it does where taking the other side once may not show all that this leads to.
"""

import functools
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomcheck.guesses import TRIFLE, Guess, stated
from oomcheck.locations import is_users
from oomcheck.meta.call_sites import asked_by_user
from oomcheck.meta.state import Tracing, slot
from oomcheck.meta.values.choices import line_of
from oomcheck.meta.values.numbers import UnknownFloat, UnknownInteger
from oomcheck.patching import patch
from oomcheck.run.branch_sources import has_no_code, is_check, leaves, may_do_more_later, only_makes_text, raising_side

_WARM_UP = 2
"""After so many updates the optimizer has its state."""
_VISITS_TO_SHOW = 2
"""What a side adds shows in the next step, which is counted only when another begins."""
_TICK = 1e-6
"""Seconds from one look at the clock to the next, so that no difference is zero."""


class Load(NamedTuple):
    """What shows that a run has become heavier."""

    held_bytes: int
    peak_bytes: int
    input_records: int

    def exceeds(self, earlier: "Load") -> bool:
        return any(now > (1 + TRIFLE) * then for now, then in zip(self, earlier, strict=True))


@dataclass
class _Branch:
    first_at: int
    """The updates before its first visit."""
    outcomes: set[bool] = field(default_factory=set)
    visits: int = 0
    turned_to: bool | None = None
    loads: list[Load] = field(default_factory=list)
    """The run's load at the visit that was turned, and at the next few."""


class _Visit(NamedTuple):
    outcome: bool
    updates: int
    backward_passes: int
    was_turned: bool


class Steering:
    def __init__(
        self, tracing: Tracing, held: Mapping[str, bool], updates: Callable[[], int], load: Callable[[], Load]
    ) -> None:
        self._tracing, self._held, self._updates, self._load = tracing, held, updates, load
        self._branches: dict[str, _Branch] = {}
        self._visits: dict[str, _Visit] = {}
        """The latest visit of each branch, the latest of all last."""
        self._before_an_end: dict[str, _Visit] = {}
        """The visits that may have ended a training loop early."""
        self._backward_passes = 0
        self._is_released = self._ran_out = False
        self.turned: tuple[str, bool] | None = None
        """The latest branch that was made to take its other side, until training has gone on for a while."""
        self._turned_at = 0

    def decide(self, name: str, usual: bool) -> bool:
        """The outcome of a branch for which the made-up values give `usual`."""
        if not self._tracing.started or self._tracing.decoding or not asked_by_user():
            return usual
        branch, outcome, updates = self._branches.setdefault(name, _Branch(self._updates())), usual, self._updates()
        branch.visits += 1
        is_due = branch.visits > 1 and branch.turned_to is None and updates >= _WARM_UP
        if turns := is_due and name not in self._held and not is_check(name):
            outcome = branch.turned_to = not usual
            self.turned, self._turned_at = (name, outcome), updates
        elif name in self._held:
            outcome = self._held[name] != (self._is_released and not is_check(name))
        if branch.turned_to is not None and len(branch.loads) <= _VISITS_TO_SHOW:
            branch.loads.append(self._load())
        branch.outcomes.add(outcome)
        self._visits.pop(name, None)
        self._visits[name], self._ran_out = _Visit(outcome, updates, self._backward_passes, turns), False
        return outcome

    def training_goes_on(self) -> None:
        self._backward_passes += 1
        if self._updates() > self._turned_at + 1:
            self.turned = None

    def loop_ends(self, updates_at_start: int, *, is_exhausted: bool) -> None:
        """Takes the end of a loop that trained. Unless it ran out of items, a branch inside it may have ended it."""
        self._ran_out = is_exhausted
        for name, visit in self._visits.items():
            if not is_exhausted and visit.updates > updates_at_start and (self._is_recent(name) or self._is_rare(name)):
                self._before_an_end.pop(name, None)
                self._before_an_end[name] = visit

    def _is_recent(self, name: str) -> bool:
        """Whether the branch was decided since the latest backward pass."""
        return self._visits[name].backward_passes == self._backward_passes

    def _is_rare(self, name: str) -> bool:
        """Whether the branch is decided only now and then, as after an evaluation. Its stop may come steps later."""
        branch = self._branches[name]
        return 0 < 2 * (branch.visits - 1) <= self._visits[name].updates - branch.first_at

    def release(self) -> None:
        """Lets each held branch take the side that ends the run."""
        self._is_released = True

    @property
    def latest(self) -> tuple[str, bool] | None:
        """The latest branch with its outcome, if training has not gone on since."""
        name = next(reversed(self._visits), None)
        return (name, self._visits[name].outcome) if name and self._is_recent(name) else None

    def _stops(self) -> dict[str, _Visit]:
        """The visits that may have ended a training early, or the run itself, the latest last."""
        last = {name: visit for name, visit in self._visits.items() if self._is_recent(name) and not self._ran_out}
        return {name: visit for name, visit in self._before_an_end.items() if name not in last} | last

    def to_hold(self) -> dict[str, bool]:
        """The sides that another pass should take throughout: to put an early end off, or because they never ran."""
        names = [name for name in self._branches if name not in self._held and not only_makes_text(name)]
        stops = {name: visit for name, visit in self._stops().items() if name in names and not is_check(name)}
        for name, visit in list(stops.items())[-1:]:
            if visit.was_turned or leaves(name):  # it is to blame, and the other sides of the rest may stop the run too
                return {name: not visit.outcome}
        wanted = {}
        for name, outcomes in ((name, self._branches[name].outcomes) for name in names):
            if is_check(name):
                if raising_side(name) in outcomes:  # the script caught that, as it does an early stop
                    wanted[name] = not raising_side(name)
            elif name in stops:
                wanted[name] = not stops[name].outcome
            elif len(outcomes) == 1 and not has_no_code(name, other := True not in outcomes):
                wanted[name] = other
        return wanted

    def to_repeat(self) -> dict[str, bool]:
        """The sides that were taken once, and that another pass should take each time."""
        stops = self._stops()
        turned = (
            (name, each.turned_to, each.loads) for name, each in self._branches.items() if each.turned_to is not None
        )
        return {
            name: side
            for name, side, loads in turned
            if name not in stops and not only_makes_text(name)
            if loads[-1].exceeds(loads[0]) or may_do_more_later(name, side)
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
