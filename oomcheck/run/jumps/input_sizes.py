"""Judges a jump by the sizes that the models are given, whatever in the script makes them."""

from typing import NamedTuple

import numpy as np

_FEWEST_STEPS, _OFTEN = 24, 3
_VARIES = 1.05


class _Size(NamedTuple):
    elements: int
    skipped: int
    """The steps of the run that were skipped before it."""


class InputSizes:
    def __init__(self) -> None:
        self._sizes: list[_Size] = []
        self._record = self.records = self.since_change = 0
        """`since_change` counts the rehearsed steps since the inputs were larger than ever before, or a test turned."""

    def note(self, elements: int, skipped: int) -> None:
        """Records the input size of a step that was rehearsed."""
        self._sizes.append(_Size(elements, skipped))
        self.since_change += 1
        if elements > _VARIES * self._record:
            self._record, self.records, self.since_change = elements, self.records + 1, 0

    @property
    def are_few(self) -> bool:
        return len(self._sizes) < _FEWEST_STEPS

    def vary(self) -> bool:
        """Whether the sizes go up and down."""
        sizes = np.array([each.elements for each in self._sizes])
        return not self.are_few and bool(
            sizes.max() >= _VARIES * np.median(sizes) and (np.diff(sizes) < 0).mean() > 0.25
        )

    def has_open_tail(self) -> bool:
        """Whether the sizes vary, and the largest has been so rare that a larger one may well come."""
        sizes = [each.elements for each in self._sizes]
        return self.vary() and sizes.count(max(sizes)) < _OFTEN

    def fell_behind(self) -> bool:
        """Whether the sizes rose steadily, and have gone on rising only with the steps that were rehearsed."""
        before = np.array([each.elements for each in self._sizes if not each.skipped])
        after = np.array([each.elements for each in self._sizes if each.skipped])
        if min(len(before), len(after)) < _FEWEST_STEPS or self._sizes[-1].skipped < 4 * len(after):
            return False
        early, middle, late = (part.max() for part in np.array_split(before, 3))
        half, end = (part.max() for part in np.array_split(after, 2))
        slope = (late - early) / (2 / 3 * len(before))
        return bool(early < middle < late <= half < end and end - late < 2 * slope * len(after))
