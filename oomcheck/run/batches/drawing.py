"""Passes over the items of an iterator by really drawing them, and stops at one that sets a record."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from oomcheck.run.batches.records import Measures, Records


class Drawn:
    def __init__(self, items: Iterator[Any], measure: Callable[[Any], Measures], seconds: float) -> None:
        """`seconds` limits the time that is spent on items which are dropped."""
        self._items, self._measure, self._seconds = items, measure, seconds
        self._ahead: deque[Any] = deque()
        self._records = Records()
        self.is_measured = True
        self.ended = self.is_too_slow = False
        self.on_dropped: Callable[[int], None] = lambda count: None
        """Is told how many items have been given or dropped so far."""
        self._count = self.latest_record = 0
        self.worth_drawing = math.inf
        """How many items hold all the records that there is time to find, if an earlier pass has shown that."""

    def __iter__(self) -> "Drawn":
        return self

    def __next__(self) -> Any:
        self._count += 1
        if self._ahead:
            return self._ahead.popleft()
        item = next(self._items)
        if self.is_measured:
            self._is_record(item, 1)
        return item

    def _is_record(self, item: Any, step: float) -> bool:
        if found := self._records.is_set_by(self._measure(item), step):
            self.latest_record = self._count + len(self._ahead)
        return found

    @property
    def can_skip(self) -> bool:
        return not self._ahead and not self.ended

    def _may_drop(self, wanted: int, step: float) -> bool:
        """Draws until so many items are ahead, and says whether they came and none was a record."""
        started = time.monotonic()
        self._ahead += (new := list(itertools.islice(self._items, wanted - len(self._ahead))))
        self.ended = len(self._ahead) < wanted
        records = [item for item in new if self._is_record(item, step)]
        self._seconds -= time.monotonic() - started
        return not (records or self.ended)

    def _drop(self, count: int) -> None:
        self._ahead = deque(itertools.islice(self._ahead, count, None))
        self._count += count
        self.on_dropped(self._count)


def skip_together(sources: Sequence[tuple[Drawn, int]], cycles: int, step: float, *, keeps_last: bool) -> int:
    """Drops up to so many cycles, and says how many. Each source comes with the items that it gives in a cycle.

    They stay in step, as the parts of a `zip` must. A record must pass the last by `step`. `keeps_last` draws one cycle
    ahead, so that the last one is never dropped. Once the time is up, the items are only taken to have been dropped.
    """
    for done in range(cycles):
        if any(items._seconds < 0 or items._count > items.worth_drawing for items, _ in sources):
            for items, _ in sources:
                items.is_too_slow = True
            return cycles
        answers = [items._may_drop(rate * (1 + keeps_last), step) for items, rate in sources]
        if not all(answers):
            return done
        for items, rate in sources:
            items._drop(rate)
    return cycles
