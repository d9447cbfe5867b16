"""A result in words: the labelled lines that every report for people shows."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from oomcheck.report.wording import percent, place, rounded_count, set_flags, signed_bytes, tensor
from oomcheck.result import Batch, Failure, Remedy, Result
from oomcheck.units import counted
from oomcheck.units import format_bytes as size

if TYPE_CHECKING:
    from oomcheck.result.baseline import BaselineComparison

UNCHECKED = "Changes to the code, not checked"
PRINTED = "What the script printed (its numbers are made up)"
_LEAST_SHARE = 0.005
"""A smaller part would be written as 0%."""
_MOST_IDS = 3
_LARGE_ON_HOST = 4 * 2**30
_MOST_CHANGES = 4
_BOUND = {frozenset(["under"]): "at least", frozenset(["over"]): "at most"}
"""What the need is, by the directions in which its doubts lie."""


class Fact(NamedTuple):
    label: str
    text: str


class Part(NamedTuple):
    """A category's part of the allocated peak."""

    category: str
    bytes: int
    share: float
    remark: str


def job(result: Result) -> str:
    """The job in one line, such as `RTX 3090 · 124M parameters · batch 8 · bf16-mixed`."""
    parts = [result.gpu.name] if result.gpu else []
    if run := result.run:
        if run.world_size > 1:
            parts = [f"{run.world_size:,} × {name}" for name in parts]
        has_frozen = run.trainable_parameters < run.parameters
        trained = f" ({rounded_count(run.trainable_parameters)} trained)" if has_frozen else ""
        batch = "dynamic batches" if (run.sampler or "").startswith("dynamic") else f"batch {run.batch_size:,}"
        parts += [f"{rounded_count(run.parameters)} parameters{trained}", batch, run.precision]
        if run.samples:
            parts.append(f"{counted(run.samples, 'sample')}, {place(run.sampler or '')}")
    return " · ".join(parts)


def memory(result: Result) -> Iterator[Fact]:
    """The lines on the job's need, its main memory and its peaks."""
    need, capacity = result.need_bytes, result.capacity_bytes
    if need is None or not capacity:
        return
    text = f"{size(need)} of {size(capacity)} ({percent(need / capacity)})"
    if result.verdict != "oom" and (doubts := [guess.direction for guess in result.guesses if guess.is_doubt]):
        text = f"{_BOUND.get(frozenset(doubts), 'about')} {text}"
    if result.overhead_bytes:
        others = result.gpu.other_processes_bytes if result.gpu else 0
        text += f", with {size(result.overhead_bytes)} outside PyTorch"
        if others:
            text += f" ({size(others)} held by other processes)"
    yield Fact("Need", text)
    if (result.host_bytes or 0) > _LARGE_ON_HOST:
        yield Fact("Main memory", f"at least {size(result.host_bytes or 0)} of tensors on one machine")
    if result.verdict == "oom":  # what a card without limit would cache says nothing of this job
        yield Fact("Peak", f"{size(result.peak_allocated_bytes or 0)} allocated (with no limit)")
        return
    peaks = (
        f"{size(result.peak_allocated_bytes or 0)} allocated · {size(result.peak_reserved_bytes or 0)} reserved · "
        f"{size(result.nvidia_smi_bytes or 0)} in nvidia-smi"
    )
    low, high = result.nvidia_smi_low_bytes, result.nvidia_smi_high_bytes
    if low and high and low < high:
        peaks += f" ({size(low)} to {size(high)})"
    yield Fact("Peak", peaks)


def parts(result: Result) -> Iterator[Part]:
    total = sum(result.breakdown.values()) or 1
    for category, held in result.breakdown.items():
        if held / total > _LEAST_SHARE:
            yield Part(category, held, held / total, _loss_remark(result) if category == "loss" else "")


def loss_buffer(result: Result) -> Iterator[Fact]:
    """The loss's largest buffer, where the loss has no row among the parts to name it."""
    if (remark := _loss_remark(result)) and all(part.category != "loss" for part in parts(result)):
        yield Fact("Loss buffer", remark.removeprefix("largest: "))


def loop(result: Result) -> Iterator[Fact]:
    """The summary of the loop, of which only the first line has a label."""
    for index, line in enumerate(result.loop_summary):
        yield Fact("" if index else "Loop seen" if result.loop else "Loop assumed", line)


def printed(result: Result) -> str:
    return "\n".join(result.loop.output) if result.loop else ""


def remedies_title(result: Result) -> str:
    """The heading of the remedies. It may say where `--set` goes, since after `--` a flag would go to the script."""
    has_flags = result.command and not result.config and all(to_paste(each) != each.command for each in result.remedies)
    return "Remedies, each checked (--set goes before --)" if has_flags else "Remedies, each checked"


def action(remedy: Remedy) -> str:
    """The remedy's description, with a warning if it changes what is learned."""
    return remedy.description if remedy.keeps_training else f"{remedy.description} This changes what is learned."


def to_paste(remedy: Remedy) -> str:
    """What applies a remedy: its command, or oomcheck's own flags where the change is not in the command."""
    return remedy.command if remedy.command and "gpu.name" not in remedy.set else set_flags(remedy.set)


def outcome_of(remedy: Remedy) -> str:
    return f"{remedy.verdict}, {size(remedy.peak_allocated_bytes)} allocated"


def _loss_remark(result: Result) -> str:
    if not result.loss_workspaces:
        return ""
    largest = max(result.loss_workspaces, key=lambda buffer: buffer.bytes)
    what = f"{tensor(largest.shape, largest.dtype) or largest.operator}, {size(largest.bytes)}"
    return f"largest: {what}, off the peak" if largest.bytes > result.breakdown["loss"] else f"largest: {what}"


def events(result: Result, *, brief: bool = False) -> Iterator[Fact]:
    """What happens in the run. If `brief`, the batch that fails stands for the worst one."""
    if batch := None if brief and result.failure else result.worst_batch:
        yield Fact("Worst batch", _worst(result, batch))
    other = result.worst_possible_batch
    if other and batch and other.peak_allocated_bytes > batch.peak_allocated_bytes:
        peak = size(other.peak_allocated_bytes)
        yield Fact("Worst possible", f"{_shape(other)} in another order, with {peak} allocated")
    if (failure := result.failure) and failure.device == "gpu":
        yield from _failure(result, failure, batch)
    if leak := result.leak:
        source = ", ".join(filter(None, [leak.module, place(leak.line)]))
        text = f"{size(leak.bytes_per_update)} for each update" + (f", from {source}" if source else "")
        yield Fact("Leak", text + (f"; the card is full at step {leak.overflow_step:,}" if leak.overflow_step else ""))


def _shape(batch: Batch | Failure) -> str:
    return " × ".join([f"batch {batch.batch_size:,}", *(f"{dim} {value:,}" for dim, value in batch.dims.items())])


def _when(result: Result, batch: Batch | Failure) -> str:
    """Where in the run a batch comes, such as `epoch 2, step 40`."""
    if batch.epoch is None:
        return "a batch that only another order makes"
    if not batch.epoch:
        return "set-up"
    when = f"epoch {batch.epoch:,}, " if result.run and result.run.samples else ""
    if batch.phase == "evaluation":
        when += "evaluation after "
    when += f"step {batch.step:,}"
    return when + (f", rank {batch.rank}" if batch.rank else "")


def _worst(result: Result, batch: Batch) -> str:
    if batch.epoch == 0:
        return "none: the peak is in the set-up"
    phase = "" if batch.phase == "evaluation" else f" ({batch.phase})"
    return f"{_shape(batch)}, at {_when(result, batch)}{phase}"


def _failure(result: Result, failure: Failure, shown: Batch | None) -> Iterator[Fact]:
    """The lines on a failure. Its shape is left out if it is that of the batch already `shown`."""
    when = _when(result, failure)
    if failure.progress and result.run and result.run.samples:
        when += f", {percent(failure.progress)} into the run"
    known = failure.epoch == 0 or (shown and _shape(shown) == _shape(failure))
    yield Fact("Fails at", when if known else f"{when}: {_shape(failure)}")
    what = " ".join(filter(None, [size(failure.tensor_bytes), tensor(failure.shape, failure.dtype)]))
    if failure.operator:
        what += f" by {failure.operator}"
    if failure.module:
        what += f" in {failure.module}"
    if failure.line:
        what += f" ({place(failure.line)})"
    yield Fact("Asked for", what)
    if failure.fragmentation:
        yield Fact("Fragmentation", f"{size(failure.free_bytes)} is free, but in pieces that are too small")
    if failure.sample_ids:
        yield Fact("Longest samples", ", ".join(failure.sample_ids[:_MOST_IDS]))
    if result.chance_of_failure and result.chance_of_failure < 1:
        yield Fact("Chance", f"{percent(result.chance_of_failure)} that a random order fails")


def limits(result: Result) -> Iterator[Fact]:
    """What the searches found."""
    if result.max_likely_batch_size:
        yield Fact("Safe batch", f"none is certain; {result.max_likely_batch_size:,} but for the doubts below")
    elif result.max_safe_batch_size is not None:
        yield Fact("Safe batch", f"up to {result.max_safe_batch_size:,}" if result.max_safe_batch_size else "none")
    if budget := result.safe_budget:
        most = f"up to {budget.max_safe_budget:,.10g}" if budget.max_safe_budget else "none"
        yield Fact("Safe budget", f"{most} (now {budget.budget:,.10g})")
        if budget.buckets:
            sizes = ", ".join(f"{bucket.longest:,}: {bucket.max_safe_batch_size:,}" for bucket in budget.buckets)
            yield Fact("Safe buckets", f"batch size by longest {budget.dim}: {sizes}")
    if length := result.safe_length:
        if not length.length:
            text = "none at this batch size"
        elif length.samples_above:
            above = f"{counted(length.samples_above, 'sample')} ({percent(length.share_above)})"
            text = f"{length.dim} up to {length.length:,}, which leaves out {above}; the longest is {length.longest:,}"
        else:
            text = f"every sample ({length.dim} up to {length.longest:,})"
        yield Fact("Safe length", text)
    if card := result.smallest_card:
        yield Fact("Smallest card", f"{card.name} ({size(card.capacity_bytes)})")


def growth_sentence(comparison: "BaselineComparison") -> str:
    peak = comparison.peak
    if not peak.bytes:
        return f"The allocated peak is unchanged at {size(peak.after)}."
    change = f"{'grew' if peak.bytes > 0 else 'shrank'} by {percent(abs(comparison.growth))}"
    beyond = ", more than --max-growth allows" if comparison.exceeded else ""
    return f"The allocated peak {change}, from {size(peak.before)} to {size(peak.after)}{beyond}."


def growth(comparison: "BaselineComparison | None") -> Iterator[Fact]:
    if comparison is None:
        return
    yield Fact("Baseline", growth_sentence(comparison))
    for label, changes in (("By category", comparison.categories), ("By module", comparison.modules)):
        largest = sorted(changes, key=lambda change: -abs(change.bytes))[:_MOST_CHANGES]
        if largest:
            yield Fact(label, ", ".join(f"{each.name or '(model)'} {signed_bytes(each.bytes)}" for each in largest))


def everything(result: Result, comparison: "BaselineComparison | None") -> list[Fact]:
    whole_loop = [Fact(first.label, "; ".join(result.loop_summary)) for first in islice(loop(result), 1)]
    return [*memory(result), *loss_buffer(result), *events(result), *limits(result), *growth(comparison), *whole_loop]
