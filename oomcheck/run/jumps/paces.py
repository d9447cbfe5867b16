"""Learns the mean pace of the lists of results that grow only in some cycles, as one for each class does."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass

from oomcheck.tracing.variables.paths import Path

_PAUSES_TO_LEARN = 32
"""The mean of so many random pauses is within a fifth of the truth, two times in three."""
_LONGEST_FIRST_PAUSE = 32
"""A list that waits for longer is left to the landings on the test that adds to it."""
_PAUSES_TO_STOP = 4
"""A list has stopped once it has waited for so many of its longest pauses."""


@dataclass
class _Pace:
    gained: float = 0
    cycles: int = 0
    """Both count from the end of its first pause, so that a list which grows on a beat gets its exact pace."""
    pauses: int = 0
    """How often it has stood still and then grown again."""
    longest_pause: int = 0
    present_pause: int = 0
    has_grown: bool = False
    """Whether it has grown since the latest jump."""

    def note(self, rise: float) -> None:
        if not (self.is_known or self.has_stopped):  # later cycles are landings, which are no fair sample
            if self.pauses:
                self.gained, self.cycles = self.gained + rise, self.cycles + 1
            if rise and self.present_pause:
                self.pauses, self.longest_pause = self.pauses + 1, max(self.longest_pause, self.present_pause)
        if self.is_known or not self.has_stopped:
            self.present_pause = 0 if rise else self.present_pause + 1
        self.has_grown |= rise > 0

    @property
    def is_known(self) -> bool:
        return self.pauses >= _PAUSES_TO_LEARN

    @property
    def has_stopped(self) -> bool:
        return self.present_pause > max(_PAUSES_TO_STOP * self.longest_pause, _LONGEST_FIRST_PAUSE)

    @property
    def is_unclear(self) -> bool:
        """Whether more cycles must run to show its pace, or to show that it still grows after a jump."""
        is_learning = bool(self.pauses or self.present_pause) and not self.is_known
        return not self.has_stopped and (is_learning or (self.is_known and not self.has_grown))


class Paces:
    """The paces of one loop's lists."""

    def __init__(self) -> None:
        self._paces: dict[Path, _Pace] = {}
        self._emptied: set[Path] = set()

    def __contains__(self, path: Path) -> bool:
        return path in self._paces

    def learn(self, rises: Mapping[Path, float]) -> None:
        """Takes what each list gained in one cycle. One that ever gets shorter has no pace."""
        self._emptied.update(path for path, rise in rises.items() if rise < 0)
        self._paces = {path: self._paces.get(path) or _Pace() for path in rises if path not in self._emptied}
        for path, pace in self._paces.items():
            pace.note(rises[path])

    def note_jump(self) -> None:
        """Forgets the paces that are half learned, since they need cycles that ran one after another."""
        self._paces = {path: pace for path, pace in self._paces.items() if pace.is_known or pace.has_stopped}
        for pace in self._paces.values():
            pace.has_grown = False

    def are_clear(self, on_a_beat: Container[Hashable]) -> bool:
        """Whether a jump can lengthen each list. Those that grow on a beat need no pace."""
        return not any(pace.is_unclear and path not in on_a_beat for path, pace in self._paces.items())

    def of_growing(self) -> dict[Path, float]:
        """The mean gain in a cycle of each list that goes on growing."""
        growing = ((path, pace) for path, pace in self._paces.items() if pace.is_known and not pace.has_stopped)
        return {path: pace.gained / pace.cycles for path, pace in growing}
