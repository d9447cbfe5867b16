"""Searches for the largest number at which a job fits, such as its batch size. Each answer has itself been replayed."""

import math
from collections.abc import Callable
from functools import cache
from typing import Generic

from oomcheck.analysis.case import Case
from oomcheck.analysis.search.boundary import find_boundary
from oomcheck.analysis.verdict import is_open_ended
from oomcheck.analysis.workload import AnyWorkload, safe_room
from oomcheck.errors import InputError, TraceError

_CLEARLY_OVER = 1.05


class Search(Generic[AnyWorkload]):
    """Cases that differ in one number, of which `known` has the value `at`."""

    def __init__(self, known: Case[AnyWorkload], at: int, make: Callable[[int], AnyWorkload]) -> None:
        self._known, self._at, self._make = known, at, make
        self._kept = {at: known}
        self._untraced: dict[int, str] = {}
        self.room = known.workload.usable(safe_room(known.gpu))
        self.estimate = cache(self._estimate)

    def boundary(self, highest: int, *, cheap_from: int = 1, aim: int | None = None) -> int:
        """The largest number that fits but for doubts, while the next one does not; 0 if there is none.

        With an `aim`, the search starts there and asks for no estimate, for when each costs a run of the job.
        """
        estimate = self.estimate if aim is None else lambda number: self.room * number / (aim + 0.5)
        number = find_boundary(self.passes, estimate, self.room, min(self._at, highest), highest, cheap_from=cheap_from)
        while number and not self.survives(number):
            number -= 1
        if reason := self._untraced.get(number + 1):
            self._known.cut_short.append(
                f"A search ended where the job could not be traced, and not where it stops fitting, so the limit that "
                f"it found may be too low. {reason}"
            )
        return number

    def survives(self, number: int) -> bool:
        return self.passes(number) and self.case_at(number).survives()

    def passes(self, number: int) -> bool:
        """Whether the job keeps its margin at this number. False if it cannot be formed or traced there."""
        try:
            case = self.case_at(number)
            if not case.keeps_margin() or (case.doubts and not is_open_ended(self._known)):
                return False
        except InputError:
            return False
        except TraceError as error:
            self._untraced[number] = error.reason
            return False
        self._kept = {self._at: self._known, number: case}
        return True

    def _estimate(self, number: int) -> float:
        try:
            return self.case_at(number).workload.estimate()
        except (InputError, TraceError):
            return math.inf

    def case_at(self, number: int) -> Case[AnyWorkload]:
        return self._kept.get(number) or self._known.instead(self._make(number))


class BatchSearch(Search[AnyWorkload]):
    def passes(self, number: int) -> bool:
        """Whether the job keeps its margin at this batch size.

        A batch of 1 needs a trace of its own, which is spared when the sizes above it show it to be hopeless.
        """
        if number == 1 < self._at and self.room * _CLEARLY_OVER < 2 * self.estimate(2) - self.estimate(3) < math.inf:
            return False
        return super().passes(number)


def largest_batch(case: Case[AnyWorkload]) -> int:
    """The largest batch size at which the run survives, doubts aside."""
    workload = case.workload
    search = BatchSearch(case, workload.batch_size, workload.with_batch_size)
    return search.boundary(workload.largest_batch_size, cheap_from=2)
