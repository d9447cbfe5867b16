"""The searches and remedies that a script gets."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from oomcheck.analysis.case import Case
from oomcheck.analysis.describe.fields import leak_is_cause
from oomcheck.analysis.remedies.changes import Change, expandable_segments
from oomcheck.analysis.remedies.trial import Trials
from oomcheck.analysis.search.limits import largest_batch
from oomcheck.config import Config
from oomcheck.config.settings import Settings
from oomcheck.errors import TraceError
from oomcheck.result import Result
from oomcheck.workloads.advisor import Advisor
from oomcheck.workloads.command.search import largest_batch_by_running, longest_length
from oomcheck.workloads.command.suggestions import suggestions
from oomcheck.workloads.command.workload import CommandWorkload
from oomcheck.workloads.study import Study

_NO_SEARCH = (
    "The largest safe batch was not searched for, because this script's trace holds at its own batch size alone. "
    "Put {batch_size} in the command, where the script takes its batch size."
)


class CommandAdvisor(Advisor[CommandWorkload]):
    def __init__(self, study: Study, settings: Settings) -> None:
        super().__init__(study, Case(_workload(study, settings), study.tick))

    def with_batch_limit(self, result: Result, *, buckets: bool = True) -> Result:
        workload = self.case.workload
        if workload.settings.command_takes_batch_size or workload.is_resizable:
            return super().with_batch_limit(result)
        return replace(result, notes=[_NO_SEARCH, *result.notes])

    def largest_batch(self) -> int:
        takes = self.case.workload.settings.command_takes_batch_size
        return largest_batch_by_running(self.case) if takes else largest_batch(self.case)

    def with_length_limit(self, result: Result) -> Result:
        return replace(result, safe_length=longest_length(self.case))

    def with_remedies(self, config: Config, result: Result) -> Result:
        def with_keys(keys: Mapping[str, Any]) -> CommandWorkload:
            return _workload(self.study, config.with_overrides(keys).settings)

        trials, changes = Trials(self.case, with_keys), list[Change]()
        searched = (
            result
            if result.max_safe_batch_size is not None or _NO_SEARCH in result.notes
            else self.with_batch_limit(result)
        )
        if size := searched.max_likely_batch_size or searched.max_safe_batch_size:
            changes.append(Change(f"use batch size {size:,}", {"batch_size": size}))
        changes += filter(None, [expandable_segments(self.case)])
        cures = [cure for cure in map(trials.attempt, changes) if cure]
        card = None if leak_is_cause(self.case) else trials.larger_card()
        return replace(
            result,
            remedies=[cure.remedy for cure in (*cures, card) if cure],
            smallest_card=card.card if card else None,
            suggestions=list(suggestions(result, result.safe_length or longest_length(self.case))),
        )


def _workload(study: Study, settings: Settings) -> CommandWorkload:
    workload = CommandWorkload(study, settings)
    with contextlib.suppress(TraceError):  # the same error comes again with the verdict, which reports it
        workload.learn_ranks()
    return workload
