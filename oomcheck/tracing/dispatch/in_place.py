"""Operators that write to their arguments, and those that would on a GPU but do not while they are traced."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

from oomcheck.cuda.plain import allocates_only_results
from oomcheck.cuda.rules import KERNELS
from oomcheck.meta.cards import running_card
from oomcheck.meta.layouts import is_dense
from oomcheck.meta.state import Tracing, current
from oomcheck.meta.storage import adopt, is_meta, storage_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.tracing.dispatch import unruled
from oomcheck.tracing.dispatch.default_rule import allocate_all, meta_layouts, pin_arguments
from oomcheck.tracing.dispatch.op_cache import RuleLedger

Written = Sequence[tuple[int, str]]
"""The position and name of each argument that an operator writes to."""

UNDONE = frozenset(
    {
        "scatter_add",
        "index_put",
        "index_add",
        "index_fill",
        "scatter",
        "put",
        "masked_scatter",
        "masked_fill",
        "logical_or",
        "logical_and",
    }
)
"""Backward formulas call these in place of their in-place forms whenever a dispatch mode is on."""
_MADE_TO_BE_FILLED = frozenset({"zeros", "new_zeros", "zeros_like", "where", "eq"})

_NEVER_IN_PLACE = ("ScatterReduceBackward", "IndexReduceBackward")
"""These formulas, in torch/csrc/autograd/FunctionsManual.cpp, fill a copy of their zeros on a GPU too."""

_filling: set[Any] = set()


def _given(written: Written, args: Any, kwargs: Any) -> list[Any]:
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in written]


def written_tensors(written: Written, args: Any, kwargs: Any) -> list[Tensor]:
    values = _given(written, args, kwargs)
    return [each for value in values for each in (value if isinstance(value, list) else [value]) if each is not None]


def rule_for(function: OpOverload, written: Written, otherwise: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The rule of an operator that writes to its arguments.

    Without a rule of its own, an operator that returns only what it writes to has its plain form's temporaries.
    """
    returns = function._schema.returns
    if function.name() in KERNELS or any(value.alias_info is None for value in returns):
        return otherwise
    plain = _plain_form(function)

    def rule(args: Any, kwargs: Any) -> Any:
        if plain is not None and plain.name() in KERNELS:
            outs = {name for _, name in written}
            _temporaries_of(KERNELS[plain.name()], args, {k: value for k, value in kwargs.items() if k not in outs})
        elif plain is None or not allocates_only_results(plain):
            unruled.account_for(function, (args, kwargs))
        results = _given(written, args, kwargs)[: len(returns)]
        return results[0] if len(returns) == 1 else tuple(results) or None

    return rule


def _plain_form(function: OpOverload) -> Any:
    """The operator with the same arguments that returns new tensors: `sort` for `sort.values`, `abs` for `abs_`."""

    def inputs(operator: OpOverload) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in operator._schema.arguments if not each.is_out]

    name = function._schema.name.removeprefix("aten::").removesuffix("_")
    if name.startswith("_foreach_"):
        return None
    packet = getattr(torch.ops.aten, name, None) if function.namespace == "aten" else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((each for each in overloads if not each._schema.is_mutable and inputs(each) == inputs(function)), None)


def _temporaries_of(rule: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Runs a rule, and takes its results out of the ledger."""
    ledger = cast(RuleLedger, current().ledger)
    for result in tree_leaves(rule(*args, **kwargs)):
        if isinstance(result, Tensor) and storage_of(result).ledger is ledger:
            ledger.waive(storage_of(result).allocation)


def _sized_by_meta_kernel(function: OpOverload, args: Any, kwargs: Any, names: Sequence[str]) -> Any:
    """Allocates the `out=` results by the meta kernel, for an operator whose plain form only calls its `out=` form."""
    args, kwargs = pin_arguments(args, kwargs) or (args, kwargs)
    outs = {name: torch.empty(0, dtype=kwargs[name].dtype, device=running_card()) for name in names}
    results = allocate_all(meta_layouts(function, args, {**kwargs, **outs}))
    unruled.account_for(function, (args, results))
    return results


def fill_empty_outputs(function: OpOverload, written: Written, args: Any, kwargs: Any) -> Any:
    """Resizes `out=` tensors with no elements, which allocates as the plain operator does. Otherwise NotImplemented."""
    names = [name for _, name in written if isinstance(kwargs.get(name), Tensor)]
    if not names or any(hint(kwargs[name].numel()) for name in names):
        return NotImplemented
    rest = {name: value for name, value in kwargs.items() if name not in names}
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(args)):
        rest.update(dtype=kwargs[names[0]].dtype, device=running_card())
    if function in _filling:
        results = _sized_by_meta_kernel(function, args, kwargs, names)
    else:
        _filling.add(function)
        try:
            results = function.overloadpacket(*args, **rest)
        finally:
            _filling.discard(function)
    if len(names) == 1:
        return adopt(kwargs[names[0]], results)
    return tuple(adopt(kwargs[name], result) for name, result in zip(names, results, strict=True))


def redo_in_place(function: OpOverload, args: Any, kwargs: Any) -> Any:
    """Runs an operator in place if a backward formula of PyTorch's has just made its target, or else NotImplemented."""
    node, first = torch._C._current_autograd_node(), args[0]
    if node is None or torch.is_grad_enabled() or isinstance(node, BackwardCFunction) or not is_meta(first):
        return NotImplemented
    made, (name, _, overload) = storage_of(first).allocation, function.__name__.partition(".")
    if made is None or made.node != node._sequence_nr() or node.name().startswith(_NEVER_IN_PLACE):
        return NotImplemented
    if made.operator not in ({"isnan"} if name == "logical_and" else _MADE_TO_BE_FILLED):
        return NotImplemented
    return getattr(getattr(torch.ops.aten, f"{name}_"), overload)(*args, **kwargs).detach()


def restore_sum(tracing: Tracing, args: Any, result: Tensor) -> None:
    """Lets a sum take its first argument's memory, if a real run would have added in place."""
    first = args[0]
    if not isinstance(first, Tensor) or not is_meta(first) or first.dtype != result.dtype:
        return
    old, new = storage_of(first).allocation, storage_of(result).allocation
    if old is None or new is None or first.shape != result.shape:
        return
    if not tracing.in_place and not _is_first_gradient(first, args[1], old.actual.node, new.node):
        return
    if first.stride() != result.stride():
        result.as_strided_(first.shape, first.stride(), first.storage_offset())
    tracing.recorder.offer_reuse(old, new)


def _is_first_gradient(first: Tensor, second: Any, made_by: int, running: int) -> bool:
    """Whether autograd is summing two gradients of one tensor, and may add the second into the first."""
    node = torch._C._current_autograd_node()
    if node is None or torch.is_grad_enabled() or not isinstance(second, Tensor):
        return False
    if first._is_view() or not is_dense(first):
        return False
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return made_by != running or len(set(edges)) < len(edges)
