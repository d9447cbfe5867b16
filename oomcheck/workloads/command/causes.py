"""Names what in a script's own code holds the memory at its peak, where no setting would free it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from oomcheck.analysis.describe.fields import worst_step
from oomcheck.analysis.replay.step_peak import Held, StepPeak
from oomcheck.analysis.schedule.script_steps import StepTrace
from oomcheck.analysis.workload import safe_room
from oomcheck.result import SafeLength
from oomcheck.trace.labels import GATHER, Category, Phase
from oomcheck.units import counted
from oomcheck.units import format_bytes as size
from oomcheck.workloads.command.workload import CommandCase

_FEW_SAMPLES = 0.01
_NOTABLE, _HUGE = 0.1, 0.2
"""Shares of the peak: the least that is named, and the least for a single tensor."""
_PILE = 4
"""So many tensors from one line have been kept from several steps."""
STATE = (Category.PARAMETERS, Category.GRADIENTS, Category.OPTIMIZER, Category.WORKSPACE)
"""The categories that are held whatever the batch is."""
_PACKED = ("uint8", "int8")

Cause = tuple[int, str]
"""The bytes that a change would save, and the sentences that say so."""


def causes(case: CommandCase, length: SafeLength | None, *, is_cured: bool) -> list[str]:
    """Sentences on what holds the peak, the largest saving first. A job that a setting cures is told only of waste."""
    peak = worst_step(case)
    total = sum(held.bytes for held in peak.alive)
    kinds = (_saving, _kept, _evaluation_with_gradients, _first_card, _unquantised)
    found = [cause for kind in kinds for cause in kind(case, peak) if cause[0] > _NOTABLE * total]
    excess = total - case.workload.usable(safe_room(case.gpu))
    if not is_cured and not any(saved >= excess for saved, _ in found):
        found += [
            *_huge_tensor(peak, total),
            *(each for each in _activations(case, peak) if each[0] > 2 * _HUGE * total),
        ]
    return [*_long_samples(length), *(sentences for _, sentences in sorted(found, reverse=True))]


def _long_samples(length: SafeLength | None) -> Iterator[str]:
    if length and length.length and 0 < length.share_above <= _FEW_SAMPLES:
        longer = f"{counted(length.samples_above, 'sample')} whose {length.dim} is above {length.length:,}"
        yield f"Drop or cut the {longer}. The run then fits as it is."


def _by_line(tensors: Iterable[Held], is_wanted: Callable[[Held], bool]) -> Iterator[tuple[str, list[Held], int]]:
    """Each line with its tensors and their bytes."""
    groups = defaultdict(list)
    for held in filter(is_wanted, tensors):
        groups[held.tensor.line or "PyTorch"].append(held)
    return ((line, group, sum(held.bytes for held in group)) for line, group in groups.items())


def _named(group: list[Held]) -> str:
    largest = max(group, key=lambda held: held.bytes)
    if not largest.tensor.shape:
        return counted(len(group), "buffer")
    name = f"{largest.tensor.dtype}{largest.dims()}"
    return name if len(group) == 1 else f"{len(group):,} tensors such as {name}"


def _saving(case: CommandCase, peak: StepPeak) -> Iterator[Cause]:
    """Finds the state dicts that saving puts on the card."""
    for line, group, held in _by_line(peak.alive, lambda held: held.tensor.phase is Phase.SAVE):
        how = "`FullStateDictConfig(offload_to_cpu=True, rank0_only=True)`, or `cpu_offload=True` for FSDP2"
        remedy = f"Gather it on the CPU, with {how}" if case.workload.script.ranks > 1 else "Copy it to the CPU"
        yield held, f"{line} puts a whole state dict on the card: {_named(group)}. {remedy}, which saves {size(held)}."


def _kept(case: CommandCase, peak: StepPeak) -> Iterator[Cause]:
    """Finds what the step with the peak inherited on the card, apart from the weights and their state."""
    before = (held for key, held in peak.at_peak.items() if not isinstance(key, int))
    for line, group, held in _by_line(
        before, lambda held: held.tensor.category not in STATE and held.tensor.phase is not Phase.SAVE
    ):
        phase, what = Counter(each.tensor.phase for each in group).most_common(1)[0][0], _named(group)
        if phase is Phase.LOAD:
            cause = "loads a checkpoint onto the card, which stays there in training"
            how = 'Load it with `map_location="cpu"`, or `del` it once it is used'
        elif phase is Phase.SETUP:
            cause = f"makes {what} in the set-up, which is held for the whole run"
            how = "Delete that once it is used, or keep it on the CPU"
        elif len(group) >= _PILE or group[0].tensor.operator == "cat":
            span = "the evaluation's earlier batches" if phase is Phase.EVALUATION else "earlier steps"
            cause, how = f"has made {what} in {span}, which is still kept", "Keep `.detach().cpu()` of it"
        else:
            cause = f"made {what} in an earlier step, which a variable still holds"
            how = "`del` that variable once it is used, or keep it on the CPU"
        yield held, f"{line} {cause}. {how}, to save {size(held)}."


def _evaluation_with_gradients(case: CommandCase, peak: StepPeak) -> Iterator[Cause]:
    step = peak.record.prepared.traced
    if isinstance(step, StepTrace) and step.about.with_gradients and not step.trains:
        kept = [held for held in peak.alive if held.tensor.category is Category.ACTIVATIONS]
        if len(kept) > 2:  # a layer needs its input and its output in any case
            saved = sum(sorted(held.bytes for held in kept)[:-2])
            what = f"The evaluation runs with gradients on, so {kept[0].tensor.line} keeps {_named(kept)}."
            yield saved, f"{what} Put it under `torch.no_grad()`, to save about {size(saved)}."


def _first_card(case: CommandCase, peak: StepPeak) -> Iterator[Cause]:
    """Finds the outputs that `DataParallel` gathers on the first card."""
    peaks = sorted(case.replayed(run, case.reported_room).allocated for run in case.sequences if run.card is not None)
    made = (change.held for change in peak.changes if change.sign > 0)
    for line, group, _ in _by_line(made, lambda held: held.tensor.operator == GATHER) if len(peaks) > 1 else ():
        what = f"`DataParallel` at {line} gathers {_named(group)} on cuda:0"
        how = "Compute the loss inside the model's `forward`, or use `DistributedDataParallel`"
        yield (
            peaks[-1] - peaks[-2],
            f"{what}, which needs {size(peaks[-1] - peaks[-2])} more than the next card. {how}.",
        )


def _unquantised(case: CommandCase, peak: StepPeak) -> Iterator[Cause]:
    """Finds the largest weights that a quantised model has left unquantised."""
    weights = [held for held in peak.alive if held.tensor.category is Category.PARAMETERS]
    if any(held.tensor.dtype in _PACKED for held in weights):
        by_module = Counter[str]()
        for held in (held for held in weights if held.tensor.dtype not in _PACKED):
            by_module[re.sub(r"\.\d+\b", ".*", held.tensor.module)] += held.bytes
        for module, held_bytes in by_module.most_common(1):
            what = (
                f"The weights of `{module}` take {size(held_bytes)}, since quantisation takes only `nn.Linear` layers."
            )
            yield held_bytes * 3 // 4, f"{what} In 4 bits they would save about {size(held_bytes * 3 // 4)}."


def _huge_tensor(peak: StepPeak, total: int) -> Iterator[Cause]:
    """Finds the line that makes the most bytes in tensors that each take much of the peak."""
    own = [held for key, held in peak.at_peak.items() if isinstance(key, int)]
    large = _by_line(own, lambda held: held.bytes > _HUGE * total and held.tensor.category not in STATE)
    for line, group, held in sorted(large, key=lambda each: -each[2])[:1]:
        is_loss = group[0].tensor.category is Category.LOSS
        how = "in chunks" if is_loss and group[0].tensor.phase is not Phase.EVALUATION else "in chunks, or on the CPU"
        yield held, f"{line} makes {_named(group)} in one piece. Compute that {how}, to save up to {size(held)}."


def _activations(case: CommandCase, peak: StepPeak) -> Iterator[Cause]:
    step, held = peak.record.prepared.traced, peak.breakdown()[Category.ACTIVATIONS]
    blocks = step.trace.repeated_blocks
    if isinstance(step, StepTrace) and step.trains and not case.workload.loop.recomputes:
        each = f"`{blocks[0]}`" if blocks else "of the model's blocks"
        how = f"Run each {each} under `torch.utils.checkpoint`, to save most of that"
        yield held, f"The forward pass keeps {size(held)} until the backward pass. {how}."
