"""Learns the numbers that move only once in many steps, as the epoch does in a loop over steps.

Jumps land on the first of the restarts or periodic tests that move them. The later ones are passed over.
"""

import math
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

_MOVES_TO_LEARN, _MOST_TRIMMED = 4, 8
MOVES_LANDED_ON = 32
"""As many as the longest table has whose lookups are not watched, since a count may go round one."""


@dataclass
class Stair:
    """The beat of a number that moves once in many steps. Its times are counted in the loop's usual steps."""

    rise: float
    first: int
    latest: int
    """When it was first and last seen to move."""
    watched_since: int
    """That time, or that of a later landing."""
    moves: int = 1
    has_started_again: bool = False

    @property
    def interval(self) -> int:
        return round((self.latest - self.first) / (self.moves - 1))

    def moves_between(self, start: int, end: int) -> int:
        return (end - self.latest) // self.interval - (start - self.latest) // self.interval

    def is_due(self, time: int) -> bool:
        """Whether a move that was not seen should have come by then."""
        return self.moves > 1 and self.moves_between(self.watched_since, time) > 0

    def steps_to(self, moves: float, now: int) -> int:
        """The steps until it has made so many more moves, and one at least."""
        return max(math.ceil(moves), 1) * self.interval - (now - self.latest) % self.interval

    def note(self, rise: float, now: int, slack: int) -> bool:
        """Says whether this move keeps to the beat. One that is learned may also start again on the beat."""
        moves = max(round((now - self.latest) / self.interval), 1) if self.moves > 1 else 1
        is_on_time = self.moves == 1 or abs(now - self.latest - moves * self.interval) < 2 * slack
        starts_again = self.moves >= _MOVES_TO_LEARN and rise * self.rise < 0
        self.has_started_again |= starts_again
        self.latest = self.watched_since = now
        self.moves += moves
        return is_on_time and (math.isclose(rise, self.rise, rel_tol=1e-6) or starts_again)


class Stairs:
    """The stairs of one run of a loop."""

    def __init__(self) -> None:
        self._stairs: dict[Hashable, Stair] = {}
        self.learned: dict[Hashable, Stair] = {}
        """The stairs that are known, and that stand still for several cycles at a time."""
        self._now, self._cycle = 0, 1
        self._usual_steps = sys.maxsize
        """The steps of a usual iteration.

        Time is counted by them, since a jump skips a periodic test's further steps.
        """

    def move_clock(self, index: int, iterations: int, steps: int) -> None:
        """Takes a cycle of so many iterations and steps, which ends at this iteration."""
        if (usual := max(steps // iterations, 1)) < self._usual_steps:
            self._usual_steps, self._stairs = usual, {}
        self._now, self._cycle = index * self._usual_steps, iterations * self._usual_steps

    def learn(self, rises: Mapping[Hashable, float], *, landed: bool) -> None:
        """Takes the numbers that moved in that cycle. Just after a jump, one that is worked out from others leaps."""
        now = self._now
        for key, rise in rises.items():
            stair = self._stairs.get(key)
            if not (stair and (landed or stair.note(rise, now, self._cycle))):
                self._stairs[key] = Stair(rise, now, now, now)
        for key, each in list(self._stairs.items()):
            if landed:  # a move is seen only at the end of its cycle, so it may have come before its beat
                each.watched_since = now + self._cycle - 1
            if each.is_due(now - 2 * self._cycle):
                del self._stairs[key]
        known = ((key, stair) for key, stair in self._stairs.items() if stair.moves >= _MOVES_TO_LEARN)
        self.learned = {key: stair for key, stair in known if stair.interval > 2 * self._cycle}

    @property
    def is_waiting(self) -> bool:
        """Whether a stair has missed its beat, and may still come late."""
        return any(stair.is_due(self._now) for stair in self.learned.values())

    def carried(self) -> set[Hashable]:
        """The numbers that have kept their beat for so long that their moves need no more landings."""
        return {key for key, stair in self.learned.items() if stair.moves > MOVES_LANDED_ON}

    def trimmed(self, room: int) -> int:
        """The longest jump that does not end in the cycle before a beat, in which the move may really come."""
        for cycles in range(room, 0, -1)[:_MOST_TRIMMED]:
            end = self._now + cycles * self._cycle
            if all(stair.steps_to(1, end) >= self._cycle for stair in self.learned.values()):
                return cycles
        return room

    def cycles_to(self, stair: Stair, moves: float) -> float:
        return stair.steps_to(moves, self._now) / self._cycle if math.isfinite(moves) else math.inf

    def period(self, stair: Stair, moves: float) -> float:
        """The cycles that so many of a stair's moves take."""
        return moves * stair.interval / self._cycle

    def gain(self, stair: Stair, cycles: int) -> float:
        return stair.rise * stair.moves_between(self._now, self._now + cycles * self._cycle)
