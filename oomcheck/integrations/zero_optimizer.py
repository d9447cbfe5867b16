"""PyTorch's `ZeroRedundancyOptimizer`, whose first rank receives the other ranks' state before a checkpoint.

Each part arrives on the card as bytes, and is loaded from those onto the card too (`_broadcast_object`).
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oomcheck.patching import wrap_on_import

_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"
_incoming: list[Iterator[dict[str, Any]]] = []


def _state_of_rank(optimizer: Any, rank: int) -> dict[str, Any]:
    """The state dict that another rank would send, with each weight's state modelled on one of this rank's."""
    own, example = next(iter(optimizer.optim.state.items()), (None, {}))
    weights, groups = list[Tensor](), []
    for group in optimizer._partition_parameters()[rank]:
        groups.append({**group, "params": list(range(len(weights), len(weights) + len(group["params"])))})
        weights += group["params"]

    def like(value: Any, weight: Tensor) -> Any:
        is_per_element = isinstance(value, Tensor) and own is not None and value.shape == own.shape
        return torch.empty_like(weight, dtype=value.dtype) if is_per_element else value

    state = {at: {name: like(value, weight) for name, value in example.items()} for at, weight in enumerate(weights)}
    return {"state": state if example else {}, "param_groups": groups}


def _consolidate(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    others = (rank for rank in range(optimizer.world_size) if rank != optimizer.rank)
    _incoming.append(_state_of_rank(optimizer, rank) for rank in others)
    try:
        original(optimizer, *args, **kwargs)
    finally:
        _incoming.pop()


def _broadcast_object(original: Any, obj: Any, src_rank: int, **options: Any) -> Any:
    """Receives another rank's state, and allocates the bytes in which it would arrive."""
    if src_rank == torch.distributed.get_rank() or not _incoming:
        return original(obj, src_rank, **options)
    received = next(_incoming[-1])
    tensors = (each for entry in received["state"].values() for each in entry.values() if isinstance(each, Tensor))
    torch.empty(sum(each.nbytes for each in tensors), dtype=torch.uint8, device=options["device"])
    return received


def install() -> None:
    wrap_on_import(_MODULE, "ZeroRedundancyOptimizer.consolidate_state_dict", _consolidate)
    wrap_on_import(_MODULE, "_broadcast_object", _broadcast_object)
