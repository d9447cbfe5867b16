"""Adds to a verdict what would fit, and what to change."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Generic

from oomcheck.analysis.case import Case
from oomcheck.analysis.search.cards import smallest_card
from oomcheck.analysis.search.limits import largest_batch
from oomcheck.analysis.verdict import is_open_ended
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.config import Config
from oomcheck.result import Result
from oomcheck.workloads.study import OutOfTime, Study


class Advisor(ABC, Generic[AnyWorkload]):
    """The searches and remedies for a case. Each kind of workload has its own advisor, since each has other knobs."""

    def __init__(self, study: Study, case: Case[AnyWorkload]) -> None:
        self.study, self.case = study, case

    def expect_search(self) -> None:
        """Prepares for a search that will follow. It is called before the first trace."""

    def with_host(self, result: Result) -> Result:
        """Adds what the job needs of main memory, if that is known."""
        return result

    def with_limits(self, result: Result) -> Result:
        result = self.with_length_limit(self.with_batch_limit(result))
        if result.verdict != "fits":
            return result
        self.study.begin("Searching for the smallest card")
        return replace(result, smallest_card=smallest_card(self.case))

    def with_batch_limit(self, result: Result, *, buckets: bool = True) -> Result:
        """Adds the largest safe batch. `buckets` asks for a limit for each bucket of a sampler that has them."""
        self.study.begin("Searching for the largest safe batch")
        size = self.largest_batch()
        safe, likely = (0, size) if size is not None and is_open_ended(self.case) else (size, None)
        return replace(result, max_safe_batch_size=safe, max_likely_batch_size=likely)

    def largest_batch(self) -> int | None:
        return largest_batch(self.case)

    def _in_time(self, seconds: float, sought: str, result: Result, search: Callable[[], Result]) -> Result:
        """What the search gives, or else `result` with a note."""
        try:
            with self.study.within(seconds):
                return search()
        except OutOfTime:
            note = f"The search for {sought} ran out of time. Raise `advice_timeout`."
            return replace(result, notes=[note, *result.notes])

    def with_length_limit(self, result: Result) -> Result:
        return result

    @abstractmethod
    def with_remedies(self, config: Config, result: Result, most: int | None = None) -> Result:
        """Adds the changes that make the job fit. With `most`, it may stop once it has so many."""
