"""The reason for a verdict, the notes on its figures, and the assumptions behind them."""

from collections.abc import Iterable, Iterator

from oomcheck.analysis.case import Case
from oomcheck.analysis.describe.fields import leak_is_cause, needed
from oomcheck.analysis.replay.size_slots import Lean
from oomcheck.analysis.replay.step_peak import Held
from oomcheck.analysis.workload import AnyWorkload, full_room, safe_room
from oomcheck.data import Chance
from oomcheck.guesses import Guess, as_clause, stated, upper_bound
from oomcheck.result import Batch, Buffer, Failure, Leak
from oomcheck.trace.format import Certainty
from oomcheck.trace.labels import OUTSIDE_STEPS, Phase
from oomcheck.units import format_bytes as size

_NOTABLE_CACHE = 1.25
_NOTABLE_SHARE = 0.1
_WHO_ASKS = {
    Phase.SETUP: "the job",
    Phase.INPUTS: "the batch",
    Phase.FORWARD: "the forward pass",
    Phase.LOSS: "the loss",
    Phase.BACKWARD: "the backward pass",
    Phase.OPTIMIZER: "the optimizer",
    Phase.EVALUATION: "the model",
    Phase.SAVE: "saving",
    Phase.LOAD: "loading",
}


def reason(case: Case[AnyWorkload], failure: Failure | None, leak: Leak | None) -> str:
    gpu = case.gpu
    need = f"{size(needed(case) + gpu.overhead_bytes)} of the {size(gpu.capacity_bytes)} on the {gpu.name}"
    if failure:
        return _failure_reason(case, failure, leak)
    if case.verdict == "fits" and not gpu.margin_bytes:
        return f"The job needs {need}, and survives."
    if case.verdict == "fits":
        return f"The job needs {need}, and survives with the margin of {size(gpu.margin_bytes)} left unused."
    if case.behind_overflow:
        return _unsettled(f"The job may need {need}, or less", case.behind_overflow[0])
    if case.doubts:
        return _unsettled(f"What could be traced needs {need}, but that may be too low", case.doubts[0])
    if case.stop:
        return f"The job needs about {need}, and survives only if cuDNN's workspaces are smaller than estimated."
    if not case.passes(max(full_room(gpu) - gpu.margin_bytes, 0), [Lean.EXPECTED]):
        return f"The job needs {need}, and survives only by using the margin of {size(gpu.margin_bytes)}."
    if not case.passes(safe_room(gpu), [Lean.EXPECTED]):
        widest = max(gpu.guesses, key=lambda guess: guess.most_bytes or 0)
        return _unsettled(f"The job needs {need}, and has no room for up to {size(gpu.uncertain_bytes)} more", widest)
    if not case.keeps_margin():
        return f"The job needs about {need}, but not if cuDNN's buffers are {case.spread:g} times their estimate."
    return f"The job needs {need}, and whether it survives depends on how its memory fragments."


def _unsettled(figures: str, guess: Guess) -> str:
    """One sentence that says what is not known, and how to settle it."""
    remedy = f"; {as_clause(guess.remedy.splitlines()[0]).rstrip('.:')}" if guess.remedy else ""
    return f"{figures}: {as_clause(guess.what).rstrip('.')}{remedy}."


def _failure_reason(case: Case[AnyWorkload], failure: Failure, leak: Leak | None) -> str:
    if failure.epoch is None:
        batch = describe_shape(failure.batch_size, failure.dims)
        when = f"In the worst batch that another order could make ({batch})"
    elif failure.epoch == 0:
        when = "During set-up"
    else:
        step = f"step {failure.step:,}" + (f" of epoch {failure.epoch:,}" if case.workload.epochs else "")
        when = f"In the evaluation after {step}" if failure.phase == Phase.EVALUATION else f"At {step}"
        when = f"After {step}" if failure.phase in OUTSIDE_STEPS else when
    who = _WHO_ASKS[Phase(failure.phase)]
    asks = f"{when}, {who} asks for {size(failure.request_bytes)}"
    if leak and leak_is_cause(case):
        kept = f"each update leaves {size(leak.bytes_per_update)} behind{_from(leak.line)}"
        return f"{asks} and the {case.gpu.name} is full, because {kept}."
    if failure.fragmentation and needed(case) <= case.workload.usable(full_room(case.gpu)):
        return f"{asks} and fails from fragmentation: {size(failure.free_bytes)} is free, but not in one piece."
    if failure.fragmentation:
        return f"{asks} when only {size(failure.free_bytes)} of the {case.gpu.name} is free, in smaller pieces."
    return f"{asks} when only {size(failure.free_bytes)} of the {case.gpu.name} is free."


def caught_failure(case: Case[AnyWorkload], failure: Failure | None) -> list[Guess]:
    """A guess that the job may go on, if a `try` of its own catches the failing allocation."""
    record = case.stop.record if failure and case.stop else None
    line = record.prepared.program.tensors[record.failed].caught_at if record and record.failed is not None else ""
    what = f"The `try` at {line} catches this failure, so the job may go on without that work."
    return [upper_bound(what, line=line)] if line else []


def describe_shape(batch_size: int, dims: dict[str, int]) -> str:
    return ", ".join([f"batch {batch_size:,}", *(f"{name} {length:,}" for name, length in dims.items())])


def _from(line: str) -> str:
    return f", made at {line}" if line else ""


def notes(
    case: Case[AnyWorkload],
    failure: Failure | None,
    leak: Leak | None,
    largest: list[Buffer],
    worst_possible: Batch | None,
) -> Iterator[str]:
    need, room = needed(case), case.workload.usable(full_room(case.gpu))
    if failure and failure.note:
        yield failure.note
    yield from (
        buffer.note for buffer in largest if buffer.note and buffer.bytes * buffer.count > need * _NOTABLE_SHARE
    )
    if failure and failure.fragmentation and not leak_is_cause(case):
        yield (
            f"The tensors never need more than {size(need)} of the {size(room)} available, so fragmentation is the "
            "only cause."
            if need <= room
            else f"Fragmentation brings the failure forward, but the job would fail without it too: its tensors need "
            f"{size(need)} of the {size(room)} available."
        )
    if leak and not leak_is_cause(case):
        yield f"Each update leaves {size(leak.bytes_per_update)} behind{_from(leak.line)}."
    if leak:
        yield "Memory grows when a tensor or its graph outlives the step. Keep `.item()` or `.detach().cpu()`."
    if failure and failure.epoch is None and worst_possible:
        yield "The seeded order survives. If your loader gives exactly that order, set `data.exact_order`."
    if not failure:
        yield from _nvidia_smi(case, need)


def elastic_note(case: Case[AnyWorkload], alive: Iterable[Held]) -> Iterator[str]:
    workspace = sum(held.bytes for held in alive if held.tensor.certainty == Certainty.ELASTIC)
    if workspace > case.reported.allocated * _NOTABLE_SHARE:
        yield f"{size(workspace)} of the peak is a convolution workspace, which cuDNN gives up when memory is short."


def chance_note(chance: Chance, epochs: int) -> str:
    span = f"{epochs:,} epochs" if epochs > 1 else "one epoch"
    if chance.estimate == 1:
        return f"Each of {chance.trials:,} random orders met a batch that is too large in {span}."
    if chance.estimate:
        share = f"{100 * chance.estimate:.3g}%"
        return f"The chance that a random order meets a batch that is too large in {span} is about {share}."
    return (
        f"None of {chance.trials:,} random orders made a batch that is too large, so the chance of one in {span} is "
        f"below {chance.at_most:.1%}."
    )


def _nvidia_smi(case: Case[AnyWorkload], need: int) -> Iterator[str]:
    reserved, overhead = case.reported.reserved, case.gpu.overhead_bytes
    if Certainty.TRIAL in case.certainties:
        yield (
            "With `cudnn_benchmark` on, cuDNN tries its plans on each new shape in as much memory as it can get, "
            "and gives it back. That raises the peaks, and what nvidia-smi shows, on a roomy card, but is not needed."
        )
    if reserved + overhead > need * _NOTABLE_CACHE and reserved > need:
        yield (
            f"nvidia-smi will show about {size(reserved + overhead)}: {size(need)} of tensors, {size(reserved - need)} "
            f"that PyTorch keeps cached and can mostly give back under pressure, and {size(overhead)} outside PyTorch."
        )


def assumptions(case: Case[AnyWorkload]) -> list[Guess]:
    """The case's guesses, and what the replay itself took or left out."""
    return [*case.guesses, *map(stated, case.run.assumptions(case.reported_run)), *map(stated, _of_scale(case))]


def _of_scale(case: Case[AnyWorkload]) -> Iterator[str]:
    """A sentence on `gpu.cudnn_scratch_scale`, if that setting changes any size."""
    scale = case.workload.scratch_scale
    if scale != 1 and any(traced.sizes.certainties - {Certainty.EXACT} for traced in case.run.traces):
        done = f"multiplied by {scale:g}" if scale else "left out"
        yield f"The buffers whose size only cuDNN knows are {done}, as `gpu.cudnn_scratch_scale` asks."
