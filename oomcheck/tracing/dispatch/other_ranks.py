"""The values that a collective leaves in its results, given that every other rank holds what this one does."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp
from torch.utils._pytree import tree_leaves

from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import known_tensor

_PASSING_ON = ("allgather", "alltoall", "gather", "scatter")
_MIXING = ("recv", "reduce_scatter")
"""How the names start of the operators that fill their first argument: with copies of their second, or otherwise."""
_FEW_FLOATS = 64
"""More are weights or activations, whose values nobody follows."""


def follow_values(function: Any, args: Any) -> None:
    """Callers exchange sizes in order to pad or to make room. Call it with the dispatch mode on; nothing allocates."""
    name = function._schema.name.removeprefix("c10d::").strip("_")
    if name in ("allreduce", "reduce") and args[2].op() == cast(Any, ReduceOp.SUM).value:
        for tensor in args[0]:
            # A longer one may have a place for each rank, in which the others hold zero.
            if hint(tensor.numel()) == 1 and tensor.dtype is not torch.bool and known_tensor(tensor):
                tensor.mul_(ProcessGroup.unbox(args[1]).size())
    elif name.startswith((*_PASSING_ON, *_MIXING)):
        own = tree_leaves(args[1]) if name.startswith(_PASSING_ON) else []
        for at, result in enumerate(tree_leaves(args[0])):
            if own and _can_repeat(source := own[at % len(own)], result):
                result.view(-1, source.numel()).copy_(source.view(1, -1))
            elif is_meta(result):
                storage_of(result).value = None


def _can_repeat(source: Tensor, result: Tensor) -> bool:
    count = hint(source.numel())
    if not count or hint(result.numel()) % count or (source.is_floating_point() and count > _FEW_FLOATS):
        return False
    return is_meta(source) == is_meta(result) and source.is_contiguous() and result.is_contiguous()
