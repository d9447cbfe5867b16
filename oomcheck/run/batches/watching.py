"""Notices that the script changes its dataset or its collator within an epoch, as a warm-up of the length does."""

from collections.abc import Hashable
from typing import Any

from torch.utils.data import DataLoader

from oomcheck.run.batches import contents
from oomcheck.run.batches.reading import DatasetChange, Telling


class Watch:
    def __init__(self, source: DataLoader[Any], telling: Telling) -> None:
        self._source, self._telling = source, telling
        self._latest, self._changes, self._place = self._settings(), 0, -1
        self._is_unchecked = False

    def _settings(self) -> Hashable:
        return contents.settings_of((self._source.dataset, self._source.collate_fn), in_brief=True)

    def sees_other_batches(self, place: int) -> bool:
        """Whether the batch at this place would no longer be as the survey has read it.

        Finding out loads a batch, and a dataset may hold a count that moves in each step. So that is done after 1, 2,
        4 and so on changes, and after a jump.
        """
        has_jumped, self._place = place > self._place + 1, place
        if has_changed := self._settings() != self._latest:
            self._changes, self._is_unchecked = self._changes + 1, True
        is_due = (has_changed and self._changes.bit_count() == 1) or (has_jumped and self._is_unchecked)
        is_other = is_due and self._telling.change_in(self._source) is not DatasetChange.NONE
        self._is_unchecked &= not is_due
        if has_changed or is_due:
            self._latest = self._settings()  # loading may have changed them too
        return is_other
