"""The kinds of change that may cure a script, each as the knobs that might make it.

A name is only a hint. A knob counts once a pass has shown that turning it does what it should.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from oomcheck.trace.labels import Category
from oomcheck.workloads.command.knobs.knob import Knob, Value
from oomcheck.workloads.command.knobs.panel import Panel
from oomcheck.workloads.command.workload import CommandWorkload

TRIES = 3
"""How many knobs are tried for one kind of change, and how many strengths of that change."""
_BATCH = r"batch|bsz|(^|_)m?bs($|_)|^b$"
_EVALUATION = r"(?<![a-z])(eval|val|test|dev_|infer|predict)"
_ACCUMULATION = r"accum|grad_?acc|(^|_)(gas|acc)($|_)|update_(freq|every)|micro_?(steps|batches)"
_LENGTH = r"(seq|sequence|context|ctx|block|cutoff|max)_?(len|length|size)$|^n_ctx$"
_RANKS = r"^(nproc_per_node|num_processes|num_gpus|n_?gpus?|devices)$"
_ANCHORS = {"Trainer": r"^(micro|per_device_train)_batch_size$|^output_dir$", "Lightning": r"^max_(epochs|steps)$"}
"""A framework's further settings are written beside these."""
_ACCUMULATION_KEYS = {"Trainer": "gradient_accumulation_steps", "Lightning": "accumulate_grad_batches"}
_AMPERE = (8, 0)


class Switch(NamedTuple):
    """A setting that is simply given another value."""

    action: str
    names: str
    wanted: Callable[[Knob], Value]
    """Gives the value for a knob of such a name, or the knob's own value if that knob cannot make the change."""
    bears_on: Sequence[Category]
    keeps_training: bool = True
    of_trainer: str = ""
    """The setting's name among the Trainer's arguments."""


def _turned_on(knob: Knob) -> Value:
    is_negative = re.search(r"(^|_)(no|disable|without|resume|load|save|path|dir)(_|$)", knob.key)
    return True if knob.value in (False, None) and not is_negative else knob.value


def _in_half(kind: str) -> Callable[[Knob], Value]:
    long = {"bf16": "bfloat16", "fp16": "float16"}[kind]
    mixed = "bf16-mixed" if kind == "bf16" else "16-mixed"
    values: Mapping[Value, Value] = {
        "no": kind,
        "fp32": kind,
        "float32": long,
        "32-true": mixed,
        "32": mixed,
        32: mixed,
    }

    def wanted(knob: Knob) -> Value:
        if knob.key.endswith(("precision", "dtype")):
            return kind if knob.value is None and "mixed" in knob.key else values.get(knob.value, knob.value)
        return _turned_on(knob)

    return wanted


def _in_8_bits(knob: Knob) -> Value:
    return "adamw_bnb_8bit" if re.fullmatch(r"None|adamw_(torch|hf)\w*", str(knob.value)) else knob.value


def _fully_sharded(knob: Knob) -> Value:
    others: Mapping[Value, Value] = {0: 3, 1: 3, 2: 3, "NO_SHARD": "FULL_SHARD", "SHARD_GRAD_OP": "FULL_SHARD"}
    return _turned_on(knob) if isinstance(knob.value, bool) else others.get(knob.value, knob.value)


def switches(job: CommandWorkload, *, fails_in_evaluation: bool) -> Iterator[Switch]:
    """The switches that the job does not have on already, and that its card can run. The least harmful come first."""
    loop, state = job.loop, (Category.PARAMETERS, Category.GRADIENTS, Category.OPTIMIZER)
    if fails_in_evaluation:
        name = "eval_accumulation_steps"
        yield Switch("move the predictions to the CPU after each batch", name, lambda _: 1, list(Category), True, name)
    if not (loop.recomputes or fails_in_evaluation):
        names = r"(grad|act).*(checkpoint|ckpt)|checkpoint.*(act|grad)|use_checkpoint|recompute|^checkpointing$"
        yield Switch("recompute activations", names, _turned_on, [Category.ACTIVATIONS], True, "gradient_checkpointing")
    names = r"liger_kernel|(fused|chunked|cut).*(loss|entropy)"
    yield Switch("fuse the loss", names, _turned_on, [Category.LOSS], True, "use_liger_kernel")
    if job.script.ranks > 1:
        names = r"^(zero_)?stage$|sharding_strategy|reshard_after_forward"
        yield Switch("shard the weights too", names, _fully_sharded, state)
    if loop.precision == "fp32":
        kind = "bf16" if job.gpu.capability >= _AMPERE else "fp16"
        names = rf"^(use_)?({kind}|amp|autocast)$|precision$|^dtype$"
        yield Switch(f"compute in {kind}", names, _in_half(kind), [Category.ACTIVATIONS, Category.LOSS], False, kind)
    yield Switch("use an 8-bit optimizer", r"^optim(izer)?$", _in_8_bits, [Category.OPTIMIZER], False, "optim")


class Levers:
    """For each kind of change, the few knobs that are likeliest to make it."""

    def __init__(self, job: CommandWorkload) -> None:
        self.panel, self._job = Panel(job.settings, job.script.sources), job

    def _new(self, key: str | None) -> Sequence[Knob]:
        anchors = _ANCHORS.get(self._job.loop.framework)
        return self.panel.new(key, anchors) if key and anchors else ()

    def _of_trainer(self, key: str) -> Sequence[Knob]:
        return self._new(key) if self._job.loop.framework == "Trainer" else ()

    def _counting(self, values: Sequence[int], hint: str, unlike: str) -> tuple[list[Knob], list[Knob]]:
        """The knobs with one of these values, in their order: those whose names hint at it, and the others."""
        found = [knob for value in dict.fromkeys(values) for knob in self.panel.knobs if knob.value == value]
        found = [knob for knob in found if type(knob.value) is int and not re.search(unlike, knob.name.lower())]
        hinted = [knob for knob in found if re.search(hint, knob.key)]
        # A 1 or a 2 with no telling name may be anything.
        return hinted, [knob for knob in found if knob not in hinted and knob.value == values[0] > 2]

    def batch(self) -> list[Knob]:
        """The knobs that may set the batch size.

        Such a knob may count the samples of one card or of all, and of one batch or of an update.
        """
        size, ranks = self._job.traced_batch_size, self._job.script.ranks
        values = [size * each * more for each in (1, self._job.loop.accumulation) for more in (1, ranks)]
        hinted, others = self._counting(values, _BATCH, f"{_EVALUATION}|{_ACCUMULATION}")
        added = self._of_trainer("per_device_train_batch_size")[:1] if size > 1 else ()
        return [*hinted[:TRIES], *(knob._replace(value=size) for knob in added), *others[:TRIES]]

    def packed_batch(self) -> list[Knob]:
        """For batches of a single row, the knob that may say how many sequences are packed into that row."""
        if self._job.traced_batch_size > 1 or not self._job.longest:
            return []
        hinted = (knob for knob in self.panel.named(_BATCH) if not re.search(_EVALUATION, knob.name.lower()))
        first = [knob for knob in hinted if type(knob.value) is int][:1]
        return [knob for knob in first if knob.value != 1]

    def accumulation(self) -> list[Knob]:
        steps = self._job.loop.accumulation
        hinted, others = self._counting([steps, steps * self._job.script.ranks], _ACCUMULATION, _EVALUATION)
        added = self._new(_ACCUMULATION_KEYS.get(self._job.loop.framework))
        return [*hinted, *(knob._replace(value=steps) for knob in added), *others][:TRIES]

    def evaluation_batch(self, size: int) -> list[Knob]:
        hinted, others = self._counting([size, size * self._job.script.ranks], _BATCH, _ACCUMULATION)
        named = [knob for knob in hinted if re.search(_EVALUATION, knob.name.lower())]
        unset = [knob for knob in self.panel.named(_BATCH) if knob.value is None and re.search(_EVALUATION, knob.key)]
        added = [*unset, *self._of_trainer("per_device_eval_batch_size")[:1], *self._of_trainer("eval_batch_size")[:1]]
        return [*named, *(knob._replace(value=size) for knob in added), *hinted, *others][: TRIES + 1]

    def length(self) -> list[Knob]:
        return [knob for knob in self.panel.named(_LENGTH) if type(knob.value) is int and knob.value >= 64][:TRIES]

    def ranks(self) -> list[Knob]:
        return [knob for knob in self.panel.named(_RANKS) if knob.value == self._job.script.ranks][:1]

    def turns_for(self, switch: Switch) -> Iterator[tuple[Knob, Value]]:
        """The first few knobs that a switch would change, each with its new value."""
        knobs = [*self.panel.named(switch.names), *self._of_trainer(switch.of_trainer)]
        turns = ((knob, switch.wanted(knob)) for knob in knobs)
        return islice(((knob, value) for knob, value in turns if value != knob.value), TRIES)
