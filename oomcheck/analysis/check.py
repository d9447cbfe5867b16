"""Puts a result together."""

from dataclasses import replace
from typing import Any

from oomcheck.analysis.case import Case
from oomcheck.analysis.describe import fields, sentences
from oomcheck.analysis.describe.details import explain
from oomcheck.analysis.remedies.finder import with_remedies
from oomcheck.analysis.replay.step_peak import buffers
from oomcheck.analysis.search import limits
from oomcheck.analysis.study import Study
from oomcheck.config import Config
from oomcheck.data import is_dynamic
from oomcheck.errors import TraceError
from oomcheck.result import Card, Result


def answer(study: Study, config: Config, *, search: bool, remedies: bool, details: bool) -> Result:
    study.begin("Replaying the run")
    case = study.case(config.settings)
    if search and not is_dynamic(case.settings.data):
        limits.anticipate_largest_batch(study, case)
    gpu = case.gpu
    known: dict[str, Any] = {
        "config": str(config.path) if config.path else None,
        "gpu": Card(gpu.key, gpu.name, gpu.capability, gpu.other_processes_bytes),
        "capacity_bytes": gpu.capacity_bytes,
        "overhead_bytes": gpu.overhead_bytes,
        "margin_bytes": gpu.margin_bytes,
    }
    try:
        result = replace(_judge(case), **known)
    except TraceError as error:
        return Result("unknown", error.reason, error.remedy, **known)
    if search:
        result = _with_limits(study, case, result)
    if remedies and not case.survives():
        study.begin("Trying remedies")
        result = with_remedies(study, config, case, result)
    if details:
        study.begin("Following the worst step")
        result = replace(result, details=explain(case))
    return result


def _judge(case: Case) -> Result:
    failure = fields.describe_failure(case, case.stop) if case.verdict == "oom" and case.stop else None
    leak, chance = fields.describe_leak(case, failure), fields.failure_chance(case)
    step_peak, losses = fields.worst_step(case), fields.loss_workspaces(case)
    worst_possible = fields.worst_possible_batch(case)
    noted = buffers((held for held in step_peak.alive if held.tensor.note), 3)
    notes = list(sentences.notes(case, failure, leak, [*losses, *noted], worst_possible))
    notes += sentences.elastic_note(case, step_peak.alive)
    if chance and chance.trials and case.settings.data:
        notes.append(sentences.chance_note(chance, case.settings.data.epochs))
    return Result(
        verdict=case.verdict,
        reason=sentences.reason(case, failure, leak),
        run=fields.describe_run(case),
        peak_allocated_bytes=case.reported.allocated,
        peak_reserved_bytes=case.reported.reserved,
        nvidia_smi_bytes=case.reported.reserved + case.gpu.overhead_bytes,
        need_bytes=fields.needed(case) + case.gpu.overhead_bytes,
        breakdown=step_peak.breakdown(),
        modules=step_peak.modules(),
        loss_workspaces=losses,
        worst_batch=fields.worst_batch(case),
        worst_possible_batch=worst_possible,
        failure=failure,
        chance_of_failure=chance.estimate if chance else None,
        leak=leak,
        notes=list(dict.fromkeys(notes)),
        assumptions=sentences.assumptions(case),
        doubts=case.doubts,
        versions=case.coverage.traces[0].trace.versions,
    )


def _with_limits(study: Study, case: Case, result: Result) -> Result:
    if is_dynamic(case.settings.data):
        study.begin("Searching for the largest safe budget")
        result = replace(result, safe_budget=limits.largest_budget(study, case))
    else:
        study.begin("Searching for the largest safe batch")
        size = limits.largest_batch(study, case)
        safe, likely = (0, size) if case.doubts else (size, None)
        result = replace(result, max_safe_batch_size=safe, max_likely_batch_size=likely)
    study.begin("Searching for the longest safe length")
    result = replace(result, safe_length=limits.longest_length(study, case))
    if result.verdict != "fits":
        return result
    study.begin("Searching for the smallest card")
    return replace(result, smallest_card=limits.smallest_card(case))
