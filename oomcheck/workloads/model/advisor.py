"""The searches and remedies that a `model` config gets."""

import contextlib
import math
from dataclasses import replace

from oomcheck.analysis.case import Case
from oomcheck.config import Config
from oomcheck.config.settings import Settings
from oomcheck.data import is_dynamic
from oomcheck.errors import InputError
from oomcheck.result import Result
from oomcheck.workloads.advisor import Advisor
from oomcheck.workloads.model import limits
from oomcheck.workloads.model.workload import ModelWorkload
from oomcheck.workloads.study import Study


class ModelAdvisor(Advisor[ModelWorkload]):
    def __init__(self, study: Study, settings: Settings) -> None:
        super().__init__(study, Case(ModelWorkload(study, settings), study.tick))
        self._dynamic = is_dynamic(settings.data)

    def expect_search(self) -> None:
        """At batch 1, starts the search's trace at batch 2 as well, since a trace at 1 holds for no other size."""
        if self.case.workload.batch_size == 1 and not self._dynamic:
            with contextlib.suppress(InputError):
                self.case.workload.with_batch_size(2).anticipate()

    def with_batch_limit(self, result: Result, *, buckets: bool = True) -> Result:
        def search() -> Result:
            if not self._dynamic:
                return Advisor.with_batch_limit(self, result)
            self.study.begin("Searching for the largest safe budget")
            return replace(result, safe_budget=limits.largest_budget(self.case, buckets=buckets))

        return self._in_time(self._seconds, "the largest safe batch", result, search)

    @property
    def _seconds(self) -> float:
        """The time that a search may take. Only a job that is rehearsed anew for each try needs a limit."""
        return math.inf if self.case.workload.is_steady else self.case.workload.settings.advice_timeout

    def largest_batch(self) -> int:
        return limits.largest_training_batch(self.case)

    def with_length_limit(self, result: Result) -> Result:
        self.study.begin("Searching for the longest safe length")
        return self._in_time(
            self._seconds,
            "the longest safe length",
            result,
            lambda: replace(result, safe_length=limits.longest_length(self.case)),
        )

    def with_remedies(self, config: Config, result: Result, most: int | None = None) -> Result:
        from oomcheck.workloads.model.remedies import with_remedies  # a job that fits never needs it

        branches = self.case.run.traces[0].trace.branches
        self.study.branches = branches if branches.compared else None
        return self._in_time(self._seconds, "remedies", result, lambda: with_remedies(config, self.case, result))
