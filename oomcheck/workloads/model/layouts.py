"""The ways to spread a job over cards of its own kind, from the fewest cards up."""

from collections.abc import Iterator
from typing import Any

from oomcheck.analysis.remedies.changes import Change
from oomcheck.workloads.model.workload import ModelCase

SHARDED = ("fsdp", "fsdp1", "zero3")
MACHINE = 8
"""The cards of one machine. Tensor parallelism stays within a machine, and a larger job takes whole machines."""


def card_counts(fewest: int, most: int) -> Iterator[int]:
    """The numbers of cards to try.

    They are powers of two up to one machine, every number of machines up to eight, and then up to a half more each
    time.
    """
    count = 2
    while count <= most:
        if count >= fewest:
            yield count
        count += min(count, MACHINE) if count < MACHINE**2 else 1 << count.bit_length() - 2


def layouts(case: ModelCase, cards: int) -> Iterator[Change]:
    """The changes that use so many cards: FSDP alone, then with the most tensor parallelism, then with less."""
    settings = case.workload.settings
    given = settings.distributed
    values: dict[str, Any] = {"distributed.strategy": "fsdp", "distributed.world_size": cards}
    if not (given and given.wrap):
        values["distributed.wrap"] = case.run.traces[0].trace.repeated_blocks
    action = f"shard the model over {cards:,} cards with FSDP"
    if settings.training.precision == "bf16-mixed" and not (given and given.param_dtype):
        values |= {"distributed.param_dtype": "bfloat16", "distributed.reduce_dtype": "float32"}
        action += " that gathers in bf16"
    left = 1 / cards if given is None or given.strategy == "ddp" else given.world_size / cards
    state = dict.fromkeys(("state", "optimizer_temporaries"), 0 if given and "zero" in given.strategy else left)
    split_already = given is not None and given.tensor_parallel > 1
    if not given or cards % given.tensor_parallel == 0:
        yield Change(action, values, state)
    can_split = (settings.model.huggingface and settings.model.lora is None) or (given and given.tensor_parallel_plan)
    for ranks in (8, 4, 2) if can_split and not split_already else ():
        if cards % ranks == 0:
            yield Change(
                f"{action}, with each layer split over {ranks} of them",
                {**values, "distributed.tensor_parallel": ranks},
                {**state, "activations": 1 / ranks},
            )
