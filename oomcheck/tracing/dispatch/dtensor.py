"""Lets DTensor plan its operators on symbolic sizes."""

import sys
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from oomcheck.meta.layouts import Layout
from oomcheck.meta.state import current, untraced
from oomcheck.meta.storage import Device, Storage, new_tensor
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.patching import when_imported, wrap
from oomcheck.tracing.dispatch.op_cache import RuleLedger


def _sizes_in(schema: Any) -> list[Any]:
    """The sizes among an operator's arguments, which may be numbers, tensors' specs, or strategies for those."""
    leaves = tree_leaves((schema.args_schema, schema.kwargs_schema))
    return [size for leaf in leaves for size in getattr(leaf, "shape", [leaf])]


def _propagate_untraced(propagate: Any, propagator: Any, schema: Any) -> Any:
    """The layouts of an operator's results, worked out with no allocation in the trace.

    DTensor works out the shapes of results on fake tensors, which take no memory but cannot hold our symbols.
    """
    if any(type(size) is SymInt for size in _sizes_in(schema)):
        return _layouts_of_results(schema)
    with untraced():
        return propagate(propagator, schema)


def _layouts_of_results(schema: Any) -> Any:
    """Runs the operator's own rule on whole tensors, with a ledger that nobody reads."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    def whole(spec: Any) -> Tensor:
        return new_tensor(
            Layout(tuple(spec.shape), tuple(spec.stride), 0, spec.tensor_meta.dtype),
            Storage(None, None, Device.GPU),
            False,
        )

    def described(result: Any) -> Any:
        return TensorMeta(result.shape, result.stride(), result.dtype) if isinstance(result, Tensor) else None

    tracing = current()
    with torch._C._DisableTorchDispatch():
        args, kwargs = tree_map_only(DTensorSpec, whole, (schema.args_schema, schema.kwargs_schema))
    outer, tracing.ledger = tracing.ledger, RuleLedger()
    try:
        results = schema.op(*args, **kwargs)
    finally:
        tracing.ledger = outer
    return type(results)(map(described, results)) if isinstance(results, list | tuple) else described(results)


def _choose_strategy(choose: Any, strategies: Any, schema: Any = None) -> Any:
    """DTensor's cheapest strategy, with the sizes pinned if it sends anything.

    A strategy that sends nothing is the cheapest at any size. Another holds only at the sizes that were priced.
    """
    chosen = choose(strategies, schema)
    if len(strategies.strategies) > 1 and schema is not None and any(map(any, chosen.redistribute_cost or ())):
        for size in _sizes_in(schema):
            if type(size) is SymInt:
                int(size)
    return chosen


def _patch_planning(planning: Any) -> None:
    wrap(planning, "ShardingPropagator._propagate_tensor_meta_non_cached", _propagate_untraced)
    if hasattr(planning, "_select_min_cost_strategy"):  # without it, comparing the costs pins the sizes
        wrap(planning, "_select_min_cost_strategy", _choose_strategy)
        costs = sys.modules["torch.distributed.tensor._collective_utils"]
        wrap(costs, "spec_to_bytes", lambda original, spec: hint(original(spec)))


def install() -> None:
    when_imported("torch.distributed.tensor._sharding_prop", _patch_planning)
