"""Notices that the script changes its dataset, collator or batch sampler within an epoch, as a warm-up does."""

import contextlib
import copy
from collections.abc import Hashable
from typing import Any

from torch.utils.data import DataLoader

from oomcheck.run.batches import contents
from oomcheck.run.batches.findings import size_of
from oomcheck.run.batches.reading import DatasetChange, Telling, seeded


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


class SamplerWatch:
    """An epoch is listed as it starts, though a real batch sampler may read its settings anew for each batch."""

    def __init__(self, source: DataLoader[Any]) -> None:
        self._source = source
        self._latest, self._changes = self._settings(), 0

    def _settings(self) -> list[Any]:
        return [each for each in getattr(self._source.batch_sampler, "__dict__", {}).values() if type(each) is int]

    def batch_after_change(self) -> int:
        """The samples in the first batch of a copy of the sampler, if it has just been changed. Otherwise 0.

        It is asked after 1, 2, 4 and so on changes, since it may hold a count that moves in each step.
        """
        if (settings := self._settings()) != self._latest:
            self._latest, self._changes = settings, self._changes + 1
            if self._changes.bit_count() == 1:
                with seeded(), contextlib.suppress(Exception):  # it may hold what cannot be copied, or have no more
                    dataset = self._source.dataset
                    twin: Any = copy.deepcopy(self._source.batch_sampler, {id(dataset): dataset})
                    return size_of(next(iter(twin)))
        return 0
