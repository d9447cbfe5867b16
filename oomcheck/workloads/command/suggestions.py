"""Changes to a script that oomcheck cannot make, in the terms of the framework that it uses."""

from collections.abc import Iterator
from typing import NamedTuple

from oomcheck.result import Result, SafeLength
from oomcheck.trace.labels import Category, Phase
from oomcheck.units import counted

_FEW_SAMPLES = 0.01
_WORTH_NAMING = 0.15
"""The least share of the peak that a change must bear on."""


class _Terms(NamedTuple):
    accumulation: str
    checkpointing: str
    precision: str
    evaluation_batch: str
    kept_outputs: str
    optimizer: str


_TRAINER = _Terms(
    "a smaller `per_device_train_batch_size` with more `gradient_accumulation_steps`",
    "`gradient_checkpointing=True`",
    "`bf16=True`, or `fp16=True` before Ampere",
    "a smaller `per_device_eval_batch_size`",
    "`eval_accumulation_steps=1`, or `preprocess_logits_for_metrics`",
    '`optim="adamw_bnb_8bit"`, LoRA, or `fsdp` on several cards',
)
_LIGHTNING = _Terms(
    "a smaller batch with `Trainer(accumulate_grad_batches=...)`",
    "`torch.utils.checkpoint` around each block",
    '`Trainer(precision="bf16-mixed")`, or "16-mixed" before Ampere',
    "a smaller batch in `val_dataloader`",
    "`.cpu()` on what `validation_step` keeps",
    'an 8-bit optimizer, or `Trainer(strategy="fsdp")` on several cards',
)
_PLAIN = _Terms(
    "a smaller batch, with the optimizer stepping after several",
    "`torch.utils.checkpoint` around each block",
    '`torch.autocast("cuda", torch.bfloat16)` around the forward pass',
    "a smaller batch and `torch.no_grad()` for the evaluation",
    "`.cpu()` on what the evaluation keeps",
    "an 8-bit optimizer, or `fully_shard` on several cards",
)


def suggestions(result: Result, length: SafeLength | None) -> Iterator[str]:
    loop, total = result.loop, sum(result.breakdown.values())
    assert loop
    terms = {"Trainer": _TRAINER, "Lightning": _LIGHTNING}.get(loop.framework, _PLAIN)

    def large(*categories: Category) -> bool:
        return sum(result.breakdown[category] for category in categories) > _WORTH_NAMING * total

    if result.leak and result.leak.overflow_step:
        return
    where = result.failure or result.worst_batch
    if where and where.phase == Phase.EVALUATION:
        if result.failure and result.failure.operator in ("cat", "stack", "new_full"):
            yield f"Keep the evaluation's outputs off the card: {terms.kept_outputs}."
        yield f"Evaluate in less memory: {terms.evaluation_batch}."
        return
    if length and length.length and 0 < length.share_above <= _FEW_SAMPLES:
        longer = f"{counted(length.samples_above, 'sample')} whose {length.dim} is above {length.length:,}"
        yield f"Drop or cut the {longer}. The run then fits as it is."
    if large(Category.ACTIVATIONS, Category.LOSS):
        yield f"Keep the effective batch: {terms.accumulation}."
        if loop.precision == "fp32":
            yield f"Train in mixed precision: {terms.precision}."
    if large(Category.LOSS):
        fused = "`use_liger_kernel=True`" if terms is _TRAINER else "a fused loss such as Liger's, or one in chunks"
        yield f"Never hold all the logits at once: {fused}."
    if large(Category.ACTIVATIONS):
        yield f"Recompute activations: {terms.checkpointing}."
    if large(Category.OPTIMIZER):
        yield f"Shrink the optimizer's state: {terms.optimizer}."
