"""What an operator allocates when it has no rule: its results, and whatever its device-independent C++ makes."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import DispatchKey, SymFloat, SymInt, Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from oomcheck.cuda.rules import KERNELS, allocate
from oomcheck.meta.layouts import Layout, dense_strides, elementwise, format_order, is_dense, suggested_format
from oomcheck.meta.state import current
from oomcheck.meta.storage import Storage, device_of, is_meta, new_tensor, storage_of
from oomcheck.meta.symbolic.algebra import GUESS
from oomcheck.meta.symbolic.sizes import hint, simplest
from oomcheck.meta.values.recipes import really
from oomcheck.tracing.dispatch import unruled
from oomcheck.tracing.dispatch.op_cache import RuleLedger

# These hand TensorIterator their second argument first, so the result is laid out like it.
_SECOND_LEADS = {"aten::threshold_backward"}
_EXPLICIT = (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional)


class UntraceableOperator(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class NeedsConcreteSizes(Exception):
    """The operator's own code cannot take symbols."""


def has_kernel(operator: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def _result_dtype(operator: OpOverload, args: Any, kwargs: Any) -> torch.dtype:
    """The dtype of a pointwise result. Promotion has many special cases, so PyTorch is asked with one CPU element."""

    def tiny(value: Any) -> Any:
        return torch.ones((1,) * min(value.dim(), 1), dtype=value.dtype) if isinstance(value, Tensor) else hint(value)

    with really():
        return operator(*map(tiny, args), **{name: tiny(value) for name, value in kwargs.items()}).dtype


def _pointwise(operator: OpOverload, args: Any, kwargs: Any) -> Tensor:
    operands = [value for value in args if isinstance(value, Tensor) and (is_meta(value) or value.dim())]
    if operator.name() in _SECOND_LEADS:
        operands.reverse()
    try:
        dtype = _result_dtype(operator, args, kwargs)
    except (RuntimeError, NotImplementedError):
        return from_meta_kernel(operator, args, kwargs)
    return allocate(elementwise(operands, dtype))


def _own_layout(tensor: Tensor, trusted: bool) -> Layout:
    """The layout that a kernel would give this result.

    A decomposition may return a view or keep its input's strides, where a kernel makes a plain new tensor.
    """
    layout = Layout.of(tensor)._replace(offset=0)
    if trusted and is_dense(tensor):
        return layout
    return layout._replace(strides=dense_strides(layout.shape, format_order(tensor.dim(), suggested_format(tensor))))


def meta_layouts(operator: OpOverload, args: Any, kwargs: Any, decomposition: Any = None) -> Any:
    """The result of the operator's meta kernel, with layouts in place of tensors."""
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "Meta"):
        raise UntraceableOperator(operator.name())
    tracing = current()
    ledger, tracing.ledger = tracing.ledger, RuleLedger()
    try:
        result = (decomposition or partial(operator._op_dk, DispatchKey.Meta))(*args, **kwargs)
    except NotImplementedError as error:
        raise UntraceableOperator(operator.name()) from error
    finally:
        tracing.ledger = ledger
    foreign = operator.namespace != "aten"
    given = {id(storage_of(each)) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and is_meta(each)}

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor) or (foreign and id(storage_of(value)) in given):
            return value
        return _own_layout(value, foreign or operator not in torch._decomp.decomposition_table)

    return tree_map(describe, result)


def allocate_all(layouts: Any) -> Any:
    if isinstance(layouts, Layout):
        return allocate(layouts)
    return type(layouts)(map(allocate_all, layouts)) if isinstance(layouts, list | tuple) else layouts


def from_meta_kernel(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    """Allocates the results that the meta kernel gives, and accounts for the unknown temporaries."""
    result = allocate_all(meta_layouts(operator, args, kwargs))
    unruled.account_for(operator, (args, kwargs, result))
    return result


def _stand_in(value: Any, number: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_stand_in(item, number) for item in value]
    if isinstance(value, SymInt | SymFloat):
        return number(value)
    if not isinstance(value, Tensor) or not is_meta(value):
        return value
    layout = Layout(tuple(map(number, value.shape)), tuple(map(number, value.stride())), 0, value.dtype)
    with torch._C._DisableTorchDispatch():
        return new_tensor(layout, Storage(None, None, device_of(value)), False)


def stand_ins(args: Any, kwargs: Any, number: Callable[[Any], Any] = simplest) -> tuple[Any, Any]:
    """Arguments for a rule to run on, so that nothing in it can keep the real ones alive."""
    return _stand_in(args, number), {name: _stand_in(value, number) for name, value in kwargs.items()}


def pin_arguments(args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """Stand-ins with concrete sizes, for a kernel that cannot take symbols. None if there are no symbols."""
    seen: list[Any] = []

    def pin(number: Any) -> Any:
        seen.append(number)
        return float(number) if isinstance(number, SymFloat) else int(number)

    pinned = stand_ins(args, kwargs, pin)
    return pinned if any(type(number) is not int for number in seen) else None


def is_refused(operator: OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether PyTorch's meta kernel finds fault with the sizes, and none of them can be an upper bound or a guess."""
    made_up = any(name.startswith(GUESS) for each in current().algebra.guards for name in each.symbols)
    if made_up or any(guess.key == "bounds" for guess in current().guesses):
        return False
    args, kwargs = stand_ins(args, kwargs, hint)
    try:
        with torch._C._DisableTorchDispatch():
            operator(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        return not isinstance(error, NotImplementedError) and not re.search(r"(?i)\b(meta|device)\b", str(error))
    return False


def _has_no_temporaries(operator: OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether, at the traced shape, the operator's C++ allocates its results and nothing else."""
    tracing, rule_ledger = current(), RuleLedger()
    ledger, tracing.ledger = tracing.ledger, rule_ledger
    try:
        args, kwargs = stand_ins(args, kwargs, hint)
        results = tree_leaves(operator._op_dk(_composite_key(operator), *args, **kwargs))
        return sum(1 for request in rule_ledger.requests if request.size) <= len(results)
    finally:
        tracing.ledger = ledger


def _from_composite(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    """Runs an operator's device-independent C++. If that refuses symbols and has no temporaries, makes the results."""
    tracing = current()
    rule_ledger: Any = tracing.ledger
    try:
        return operator._op_dk(_composite_key(operator), *args, **kwargs)
    except RuntimeError as error:
        if "symbolic" not in str(error).lower() and "symint" not in str(error).lower():
            raise
    if not _has_no_temporaries(operator, args, kwargs):
        raise NeedsConcreteSizes
    rule_ledger.restart()
    decomposition = torch._decomp.decomposition_table.get(operator)
    return allocate_all(meta_layouts(operator, args, kwargs, decomposition))


def _composite_key(operator: OpOverload) -> Any:
    """The dispatch key of an operator's C++, if that is written in other operators for every device."""
    keys = (key for key in _EXPLICIT if has_kernel(operator, key.name))
    return None if has_kernel(operator, "CPU") else next(keys, None)


def rule_for(operator: OpOverload) -> Callable[[Any, Any], Any]:
    """A function of (args, kwargs) that makes what the operator makes on a GPU."""
    if rule := KERNELS.get(operator.name()):
        return lambda args, kwargs: rule(*args, **kwargs)
    if operator.namespace in ("aten", "torch_nn"):
        if torch.Tag.pointwise in operator.tags and len(operator._schema.returns) == 1:
            return lambda args, kwargs: _pointwise(operator, args, kwargs)
        if _composite_key(operator) is not None:
            return lambda args, kwargs: _from_composite(operator, args, kwargs)
    return lambda args, kwargs: from_meta_kernel(operator, args, kwargs)
