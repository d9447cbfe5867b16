"""Operators without a rule. Their results are counted, and what else their kernels allocate is not known."""

from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from oomcheck.cuda.plain import allocates_only_results
from oomcheck.cuda.rules import on_gpu
from oomcheck.guesses import TRIFLE, doubt, stated
from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import current

_COPIES, _LEAST_ITEM = 32, 4
"""An allowance, not a measurement: a kernel's temporaries are taken to be at most 32 copies of all its operands and
results, in single precision or wider."""
NO_RULE = "has no memory rule"


def account_for(operator: OpOverload, tensors: Any) -> None:
    """Raises a doubt if the temporaries of a call on these operands and results could matter.

    The comparison leaves a guard, so a batch on the other side of it gets a trace of its own.
    """
    if allocates_only_results(operator):
        return
    distinct = {id(each): each for each in tree_leaves(tensors) if isinstance(each, Tensor) and on_gpu(each)}
    if not distinct:
        return
    tracing, name, line = current(), operator._schema.name.removeprefix("aten::"), current_line()
    most = _COPIES * sum(each.numel() * max(each.dtype.itemsize, _LEAST_ITEM) for each in distinct.values())
    if most < int(tracing.read_card("capacity_bytes") * TRIFLE):
        tracing.guess(
            stated(f"The operator {name} {NO_RULE}, but its operands are too small for temporaries to matter.")
        )
    else:
        where = f" at {line}" if line else ""
        tracing.guess(
            doubt(
                f"The operator {name}{where} {NO_RULE}, so the temporaries inside its kernel are not counted.",
                "Declare them under `extensions`.",
                line=line,
                key="extensions",
            )
        )
