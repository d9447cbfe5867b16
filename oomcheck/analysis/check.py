"""The verdict on a case and the figures behind it, as a result."""

from dataclasses import replace
from typing import Any

from oomcheck.analysis.case import Case
from oomcheck.analysis.describe import fields, nvidia_smi, sentences
from oomcheck.analysis.describe.cards import cards_note
from oomcheck.analysis.replay.step_peak import buffers
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.errors import TraceError
from oomcheck.guesses import distinct, stated
from oomcheck.result import Card, Guessed, Result


def judge(case: Case[AnyWorkload], config: str | None) -> Result:
    """A result without searches or remedies. A job that cannot be traced is `unknown`."""
    gpu = case.gpu
    known: dict[str, Any] = {
        "config": config,
        "gpu": Card(gpu.key, gpu.name, gpu.capability, gpu.other_processes_bytes),
        "capacity_bytes": gpu.capacity_bytes,
        "overhead_bytes": gpu.overhead_bytes,
        "margin_bytes": gpu.margin_bytes,
    }
    try:
        sharper = case.workload.sharpened() if case.verdict == "oom" else None
        return replace(_judge(case.instead(sharper) if sharper else case), **known)
    except TraceError as error:
        return Result("unknown", error.reason, _advice(error), fault=error.fault, **known)


def _advice(error: TraceError) -> str:
    output = "".join(f"\n    {line}" for line in error.output.splitlines())
    return f"{error.remedy}\n\nIts last output:\n{output}" if output else error.remedy


def _judge(case: Case[AnyWorkload]) -> Result:
    failure = fields.describe_failure(case, case.stop) if case.verdict == "oom" and case.stop else None
    leak, stop = fields.describe_leak(case, failure), case.stop if failure else None
    chance = case.workload.chance_of_failure(stop, certain=fields.leak_is_cause(case))
    step_peak, losses = fields.worst_step(case), fields.loss_workspaces(case)
    worst_possible = fields.worst_possible_batch(case)
    noted = buffers((held for held in step_peak.alive if held.tensor.note), 3)
    notes = list(sentences.notes(case, failure, leak, [*losses, *noted], worst_possible))
    notes += cards_note(case)
    notes += sentences.elastic_note(case, step_peak.alive)
    if chance and chance.trials and case.workload.epochs:
        notes.append(sentences.chance_note(chance, case.workload.epochs))
    shown = nvidia_smi.reading(case)
    doubts = distinct([*case.behind_overflow, *case.doubts, *sentences.caught_failure(case, failure)])
    guesses = distinct(
        [*doubts, *sentences.assumptions(case), *map(stated, [] if failure else nvidia_smi.explanation(shown))]
    )
    return Result(
        verdict=case.verdict,
        reason=sentences.reason(case, failure, leak),
        run=case.workload.describe(case.reported_run.training_steps),
        loop=case.workload.loop,
        loop_summary=case.workload.loop_summary(fields.weights_dtype(step_peak)),
        peak_allocated_bytes=case.reported.allocated,
        peak_reserved_bytes=case.reported.reserved,
        nvidia_smi_bytes=shown.likely,
        nvidia_smi_low_bytes=shown.low,
        nvidia_smi_high_bytes=shown.high,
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
        assumptions=[str(guess) for guess in guesses],
        doubts=[str(guess) for guess in doubts],
        guesses=[Guessed(guess.direction.value, *guess[1:], is_doubt=guess in doubts) for guess in guesses],
        fault="oomcheck" if case.verdict == "unknown" else None,
        versions=case.run.traces[0].trace.versions,
    )
