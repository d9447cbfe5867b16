"""Gives values to the choices of a mixture of experts, so that the sizes which follow from them can be known."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomcheck.meta.state import current
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import Origin, define, known_tensor

AFTER: dict[str, Callable[..., None]] = {}
"""What runs after an operator to follow its values, by name. Each is called with the result and then the arguments."""

_MOST_EXPERTS = 1024


def _route(indices: Tensor, scores: Tensor, chosen: int, dim: int | None) -> None:
    """Gives picks among a few scores the indices of a routing: each expert gets a token, the first ones the rest."""
    if dim is None or scores.dim() < 2 or dim % scores.dim() != scores.dim() - 1 or len(current().recorder.modules) < 2:
        return
    experts = scores.shape[-1]
    if not isinstance(experts, int) or experts > _MOST_EXPERTS or known_tensor(indices) is not None:
        return
    sizes, balanced = list(indices.shape), current().unknowns.least_sizes

    def compute(scenario: Any) -> Tensor:
        shape = [size if isinstance(size, int) else size.node.evaluate(dict(scenario.shape)) for size in sizes]
        picks = torch.arange(chosen).repeat(torch.Size(shape).numel() // chosen)
        spread = len(picks) if balanced else min(len(picks), -(-experts // chosen) * chosen)
        picks[:spread] = torch.arange(spread) % experts
        return picks.view(shape)

    define(indices, compute, frozenset(), Origin.ROUTING)


AFTER["topk"] = lambda result, scores, k, dim=-1, *_, **__: _route(result[1], scores, hint(k), dim)
AFTER["argmax"] = lambda result, scores, dim=None, *_, **__: _route(result, scores, 1, dim)
AFTER["max"] = lambda result, scores, dim=None, *_, **__: _route(result[1], scores, 1, dim) if dim is not None else None
