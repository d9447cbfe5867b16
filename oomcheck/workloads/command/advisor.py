"""The searches and remedies that a script gets."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from oomcheck.analysis.case import Case
from oomcheck.analysis.describe.fields import leak_is_cause
from oomcheck.analysis.remedies.changes import Change
from oomcheck.analysis.remedies.trial import Trials
from oomcheck.analysis.search.limits import largest_batch
from oomcheck.analysis.workload import safe_room
from oomcheck.config import Config
from oomcheck.config.settings import Settings
from oomcheck.errors import TraceError
from oomcheck.result import Remedy, Result
from oomcheck.workloads.advisor import Advisor
from oomcheck.workloads.command.causes import causes
from oomcheck.workloads.command.cures import Cures, with_command
from oomcheck.workloads.command.host import with_host
from oomcheck.workloads.command.levers import Levers
from oomcheck.workloads.command.search import BatchKnob, largest_batch_by_running, longest_length
from oomcheck.workloads.command.workload import CommandWorkload
from oomcheck.workloads.study import OutOfTime, Study

_NO_SEARCH = (
    "The largest safe batch was not searched for, because this script's trace holds at its own batch size alone, and "
    "no setting was found that changes it. Put {batch_size} in the command, where the script takes its batch size."
)


class CommandAdvisor(Advisor[CommandWorkload]):
    def __init__(self, study: Study, settings: Settings) -> None:
        super().__init__(study, Case(_workload(study, settings), study.tick))

    @cached_property
    def _levers(self) -> Levers:
        return Levers(self.case.workload)

    @cached_property
    def _batch_knob(self) -> BatchKnob:
        return BatchKnob(self.case.workload, self._levers)

    def with_host(self, result: Result) -> Result:
        return with_host(result, self.case.workload)

    def with_batch_limit(self, result: Result, *, buckets: bool = True) -> Result:
        def search() -> Result:
            found = Advisor.with_batch_limit(self, result)
            return replace(found, notes=[_NO_SEARCH, *found.notes]) if found.max_safe_batch_size is None else found

        return self._in_time(self.case.workload.settings.advice_timeout, "the largest safe batch", result, search)

    def largest_batch(self) -> int | None:
        job = self.case.workload
        if job.is_resizable and not job.settings.command_takes_batch_size:
            size = largest_batch(self.case)
            # Only a run shows whether an evaluation's size follows the training's, as `2 * args.batch_size` does.
            if size <= job.batch_size or job.with_batch_size(size).peak_if_evaluation_follows() <= safe_room(job.gpu):
                return size
        return largest_batch_by_running(self.case, self._batch_knob)

    def with_length_limit(self, result: Result) -> Result:
        return replace(result, safe_length=longest_length(self.case))

    def with_remedies(self, config: Config, result: Result, most: int | None = None) -> Result:
        def with_keys(keys: Mapping[str, Any]) -> CommandWorkload:
            return _workload(self.study, config.with_overrides(keys).settings)

        trials, found, card, notes = Trials(self.case, with_keys), list[Remedy](), None, result.notes
        try:
            with self.study.within(config.settings.advice_timeout):
                found.extend(islice(self._cures(trials), most))  # it keeps those that come before the time is up
                card = None if most or leak_is_cause(self.case) else trials.larger_card()
        except OutOfTime:
            notes = ["The search for further remedies ran out of time. Raise `advice_timeout`.", *notes]
        is_cured = any(each.keeps_training and each.command for each in found)
        return replace(
            result,
            remedies=[*found, *([with_command(card.remedy, self.case.workload)] if card else [])],
            smallest_card=card.card if card else None,
            suggestions=causes(self.case, result.safe_length or longest_length(self.case), is_cured=is_cured),
            notes=notes,
        )

    def _cures(self, trials: Trials[CommandWorkload]) -> Iterator[Remedy]:
        """The remedies that the script's knobs give; failing any, a smaller batch if the trace can be resized."""
        job, has_cure = self.case.workload, False
        for remedy in Cures(trials, self.case, self._levers, self._batch_knob):
            has_cure = True
            yield remedy
        if not has_cure and job.is_resizable and (size := largest_batch(self.case.instead(job.resizable()))):
            cure = trials.attempt(Change(f"use batch size {size:,}", {"batch_size": size}, keeps_training=False))
            if cure:
                yield with_command(cure.remedy, job.with_batch_size(size))


def _workload(study: Study, settings: Settings) -> CommandWorkload:
    workload = CommandWorkload(study, settings)
    with contextlib.suppress(TraceError):  # the same error comes again with the verdict, which reports it
        workload.learn_ranks()
    return workload
