"""The values that a collective leaves in its results, given that every other rank holds what this one does."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp
from torch.utils._pytree import tree_leaves

from oomcheck.meta.storage import is_meta, unknown
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import define, known_tensor, really
from oomcheck.patching import wrap
from oomcheck.tracing.patches import groups

_PASSING_ON = ("allgather", "alltoall", "gather", "scatter")
_MIXING = ("recv", "reduce_scatter")
"""How the names start of the operators that fill their first argument: with copies of their second, or otherwise."""
_FEW_FLOATS = 64
"""The most floats whose values are followed through a collective. More are weights or activations."""


def follow_values(function: Any, args: Any) -> None:
    """Fills a collective's results with copies of this rank's values, or makes them unknown.

    Callers exchange sizes in order to pad or to make room. Call it with the dispatch mode on; nothing allocates.
    """
    name = function._schema.name.removeprefix("c10d::").strip("_")
    if name.startswith((*_PASSING_ON, *_MIXING)):
        own = tree_leaves(args[1]) if name.startswith(_PASSING_ON) else []
        for at, result in enumerate(tree_leaves(args[0])):
            if own and _can_repeat(source := own[at % len(own)], result):
                result.view(-1, source.numel()).copy_(source.view(1, -1))
            else:
                unknown(result)


def _reduce(original: Any, group: ProcessGroup, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Follows a sum before it reaches its operator, which cannot tell it from another reduction on torch 2.6."""
    given = [getattr(each, "reduceOp", each) for each in (*args, *kwargs.values())]
    if all(each == ReduceOp.SUM for each in given if isinstance(each, ReduceOp | ReduceOp.RedOpType)):
        for tensor in tree_leaves(tensors):
            _sum_over(group, tensor, tensor)
    return original(group, tensors, *args, **kwargs)


def _sum_over(group: ProcessGroup, own: Tensor, result: Tensor) -> None:
    """Gives `result` the sum of `own` over the group's ranks, if the values of `own` are known and followed."""
    is_followed = own.dtype is not torch.bool and not (own.is_floating_point() and hint(own.numel()) > _FEW_FLOATS)
    if not is_followed or not (source := known_tensor(own)):
        return
    summed = functools.partial(_summed, group.rank(), group.size())
    if not is_meta(result):
        with really():
            result.copy_(summed(result))
    elif result._is_view():  # its storage holds more, which must keep its values
        result.mul_(group.size())
    else:
        define(result, lambda at: summed(source.really_at(at)), source.symbols, source.recipe.origin)


def _summed(rank: int, ranks: int, values: Tensor) -> Tensor:
    """The sum of these values over all ranks.

    A tensor may have a row for each rank, in which the others hold zero. Summing then gathers them.
    """
    has_rows = values.shape[:1] == (ranks,) and values.count_nonzero() == values[rank].count_nonzero()
    return values[rank].expand_as(values).clone() if has_rows else values * ranks


def _after_functional_sum(result: Tensor, own: Tensor, operation: str, group: Any) -> None:
    if operation == "sum":
        _sum_over(groups.unwrapped(group), own, result)


AFTER = dict.fromkeys(("_c10d_functional::all_reduce", "_c10d_functional::all_reduce_"), _after_functional_sum)
"""What gives a collective's result its values, by operator. Each is called with the result and then the arguments."""


def _can_repeat(source: Tensor, result: Tensor) -> bool:
    """Whether `result` can be filled with whole copies of `source`, whose values are worth following."""
    count = hint(source.numel())
    if not count or hint(result.numel()) % count or (source.is_floating_point() and count > _FEW_FLOATS):
        return False
    return is_meta(source) == is_meta(result) and source.is_contiguous() and result.is_contiguous()


def install() -> None:
    for name in ("allreduce", "reduce"):
        wrap(ProcessGroup, name, _reduce)
