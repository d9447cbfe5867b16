"""Follows which known integers a selection was made from, so that `unique` of it is bounded by how many those are.

A detector selects boxes by their unknown scores, and then loops over the classes that are left.
"""

from torch import Tensor

from oomcheck.meta.state import current
from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.meta.symbolic.sizes import Size, smaller
from oomcheck.meta.values import reading
from oomcheck.meta.values.recipes import Origin, known_tensor
from oomcheck.tracing.dispatch.routing import AFTER


def _select(result: Tensor, source: Tensor, *_: object, **__: object) -> None:
    """Notes on a selection of integers the constant tensor that they were selected from, if there is one."""
    if is_meta(result) and is_meta(source) and not source.is_floating_point() and current().started:
        known = known_tensor(source)
        is_fixed = known is not None and known.recipe.origin is Origin.CONSTANT
        storage_of(result).selected_from = known if is_fixed else storage_of(source).selected_from


AFTER.update(dict.fromkeys(("index", "index_select", "gather"), _select))


def bound_of(tensor: Tensor) -> Size:
    """The most distinct values that a tensor can hold."""
    source = storage_of(tensor).selected_from if is_meta(tensor) else None
    count = source and reading.read(source, lambda values: len(values.unique()))
    return tensor.numel() if count is None else smaller(count, tensor.numel())
