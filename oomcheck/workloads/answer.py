"""A whole check of one config: the verdict, then the searches, remedies and details that were asked for."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from oomcheck.analysis.check import judge
from oomcheck.config import Config
from oomcheck.config.settings import Settings
from oomcheck.result import Result
from oomcheck.workloads.advisor import Advisor
from oomcheck.workloads.model.advisor import ModelAdvisor
from oomcheck.workloads.study import Study


def advisor_for(study: Study, settings: Settings) -> Advisor[Any]:
    study.begin_check()
    if settings.command is None:
        return ModelAdvisor(study, settings)
    from oomcheck.workloads.command.advisor import CommandAdvisor  # a cached check imports only what it needs

    return CommandAdvisor(study, settings)


def answer(
    study: Study,
    config: Config,
    *,
    search: bool,
    remedies: bool,
    details: bool,
    on_verdict: Callable[[Result], None] | None = None,
) -> Result:
    study.begin("Replaying the run")
    advisor = advisor_for(study, config.settings)
    if search:
        advisor.expect_search()
    result = judge(advisor.case, str(config.path) if config.path else None)
    if (command := config.settings.command) is not None:
        result = replace(result, command=command if isinstance(command, str) else shlex.join(command))
    if not result.has_figures:
        return result
    result = advisor.with_host(result)
    if on_verdict:
        on_verdict(result)
    if result.failure and result.failure.device == "host":  # no search or remedy looks at the host
        search = remedies = False
    if search:
        result = advisor.with_limits(result)
    if remedies and not advisor.case.survives():
        study.begin("Trying remedies")
        result = advisor.with_remedies(config, result)
    result = replace(result, notes=list(dict.fromkeys([*result.notes, *advisor.case.cut_short])))
    if details:
        from oomcheck.analysis.describe.details import explain

        study.begin("Following the worst step")
        result = replace(result, details=explain(advisor.case))
    return result


def first_cure(study: Study, config: Config) -> Result:
    """The verdict on a script, with its least harmful remedy unless it fits."""
    advisor = advisor_for(study, config.settings)
    result = judge(advisor.case, None)
    if not result.has_figures or (result := advisor.with_host(result)).verdict == "fits" or advisor.case.survives():
        return result
    study.begin("Trying remedies")
    return advisor.with_remedies(config, result, most=1)
