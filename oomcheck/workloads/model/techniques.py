"""The changes to a job that can save memory, whatever its batches are."""

from collections.abc import Iterator
from typing import Any

from oomcheck.analysis.describe.fields import worst_step
from oomcheck.analysis.remedies.changes import Change
from oomcheck.trace.labels import Category
from oomcheck.workloads.model.layouts import SHARDED
from oomcheck.workloads.model.workload import ModelCase

_FUSED = ("adam", "adamw", "sgd")
_AMPERE = (8, 0)
_CHUNKS, _LARGE_SHARE = 8, 0.15


def _loss_is_large(case: ModelCase) -> bool:
    """Whether a language model's own loss, which can be chunked, is much of the peak."""
    settings = case.workload.settings
    own_loss = settings.model.task == "causal-lm" and settings.loss == "model" and not settings.training.step_function
    if not own_loss or settings.training.loss_chunks:
        return False
    held = worst_step(case).breakdown()
    return held[Category.LOSS] > _LARGE_SHARE * sum(held.values())


def techniques(case: ModelCase) -> Iterator[Change]:
    """The techniques that the job does not use yet, least intrusive first."""
    settings = case.workload.settings
    optimizer, training = settings.optimizer, settings.training
    if optimizer.factory is None and optimizer.name.lower() in _FUSED and not optimizer.args.get("fused"):
        values = {"optimizer.args.fused": True} | (
            {"optimizer.args.foreach": None} if "foreach" in optimizer.args else {}
        )
        yield Change("pass fused=True to the optimizer", values, {"optimizer_temporaries": 0})
    if training.keep_output != "until_loss" and training.step_function is None:
        # An output that is dropped at the end of its step cannot be told from the other activations.
        saved = {"output": 0.0} if training.keep_output == "until_next_forward" else {"activations": 0.7}
        yield Change("delete the model's output before backward", {"training.keep_output": "until_loss"}, saved)
    if _loss_is_large(case):
        action = f"compute the loss in {_CHUNKS} chunks of tokens, or with a fused kernel such as Liger's"
        yield Change(action, {"training.loss_chunks": _CHUNKS}, {"batch": 0.05, "output": 0, "activations": 0.2})
    if training.precision == "fp32":
        precision = "bf16-mixed" if case.gpu.capability >= _AMPERE else "fp16-mixed"
        halves = dict.fromkeys(("activations", "output", "batch"), 0.45)
        yield Change(f"train in {precision} precision", {"training.precision": precision}, halves, keeps_training=False)
    blocks = case.run.traces[0].trace.repeated_blocks
    if not training.gradient_checkpointing and (settings.model.huggingface or blocks):
        value, what = (True, "") if settings.model.huggingface else (blocks, f" for each {' and '.join(blocks)}")
        action = f"turn on gradient checkpointing{what}"
        yield Change(action, {"training.gradient_checkpointing": value}, {"activations": 0.05})


def lighter_evaluations(case: ModelCase) -> Iterator[Change]:
    evaluation = case.workload.settings.evaluation
    if evaluation and not evaluation.no_grad:
        yield Change("evaluate under torch.no_grad()", {"evaluation.no_grad": True})
    if evaluation and evaluation.keep_outputs:
        yield Change("keep the evaluation's outputs on the CPU", {"evaluation.keep_outputs": False})


def shardings(case: ModelCase, most_ranks: int) -> Iterator[Change]:
    """FSDP over the job's own cards if it does not shard everything yet, and then over twice as many each time."""
    distributed = case.workload.settings.distributed
    ranks = distributed.world_size if distributed else 1
    sharded = distributed is not None and distributed.strategy in SHARDED
    values: dict[str, Any] = {}
    if not sharded:
        values = {"distributed.strategy": "fsdp", "distributed.wrap": case.run.traces[0].trace.repeated_blocks}
    count = ranks if ranks > 1 and not sharded else 2 * ranks
    while count <= most_ranks:
        left = (ranks if sharded else 1) / count if not distributed or "zero" not in distributed.strategy else 0
        action = f"shard the model over {count:,} cards" + ("" if sharded else " with FSDP")
        shares = dict.fromkeys(("state", "optimizer_temporaries"), left)
        yield Change(action, {**values, "distributed.world_size": count}, shares, keeps_training=count == ranks)
        count *= 2
