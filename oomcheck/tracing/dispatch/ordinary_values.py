"""Answers the tests that a script's own loop makes of unknown values: a loss is finite, and compares as 1."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomcheck.meta.layouts import Layout
from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values import reading
from oomcheck.meta.values.recipes import KnownCall, Origin, define, known_tensor

TESTS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isposinf", "isneginf"})


def answer_test(function: Any, args: Any, kwargs: Any, result: Any, *, in_model: bool) -> None:
    """Gives the result of a test the values that it would have if every unknown operand were all ones.

    Inside a model that is done only for whether one number, such as a loss, is finite. Any other test is a branch.
    """
    if not isinstance(result, Tensor) or not is_meta(result) or storage_of(result).value is not None:
        return
    if in_model and result.dim():
        return
    unknown = [each for each in args if isinstance(each, Tensor) and is_meta(each) and known_tensor(each) is None]
    if not unknown:
        return
    # `isfinite` is made of `x == x` and `abs(x) != inf`. No ordinary step takes the other side of such a test.
    asks_if_finite = len(args) == 1 or args[0] is args[1] or (type(args[1]) is float and math.isinf(args[1]))
    if in_model and not asks_if_finite:
        return
    ones = {id(each): _ones(each, Origin.CONSTANT if asks_if_finite else Origin.ORDINARY) for each in unknown}
    given = [ones.get(id(each), each) for each in args]
    storage_of(result).value = KnownCall(function, given, kwargs).result(0, Layout.of(result))


def _along(scores: Tensor, dim: int = -1, *_: Any, **__: Any) -> int:
    """The length of the axis that a softmax or a ranking runs along."""
    return hint((scores.shape or [1])[dim])


def _of_source(source: Tensor | list[Tensor], *_: Any, **__: Any) -> int:
    """The `Storage.classes` of an operator's input, or of the last of a list of inputs."""
    last = source[-1] if isinstance(source, list) else source
    return storage_of(last).classes if is_meta(last) else 0


CLASSES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("_softmax", "_log_softmax", "sort"), _along),
    "topk": lambda scores, k, *rest: _along(scores, *rest),
    **dict.fromkeys(("exp", "_to_copy", "clone", "cat", "stack", "mean"), _of_source),
}
"""For each operator that makes or passes on chances or a ranking, the `Storage.classes` of its last result."""


def _ones(tensor: Tensor, origin: Origin) -> Tensor:
    one = reading.on_cpu((), tensor.dtype)
    return define(one, lambda _: torch.ones(()), frozenset(), origin)
