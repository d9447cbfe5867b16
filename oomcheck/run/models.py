"""What a script's model is, before any sharding or packing of its weights."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from oomcheck.tracing.observer import whole_size


class SeenModel(NamedTuple):
    kind: str
    sizes: Counter[torch.dtype]
    """How many weights it has of each dtype."""
    trained: int
    computes_in: torch.dtype | None
    """The dtype to which FSDP casts them."""
    identities: frozenset[int]
    """The `id` of each weight, which tells that one model is a part of another."""


def seen_model(model: nn.Module, wrappers: Sequence[nn.Module]) -> SeenModel:
    sizes, trained = Counter[torch.dtype](), 0
    modules = [*(each for each in wrappers if any(inner is model for inner in each.modules())), *model.modules()]
    flat: dict[int, Any] = {id(each._flat_param): each._flat_param for each in modules if vars(each).get("_handle")}
    views = {id(each) for whole in flat.values() for each in whole._params or ()}  # FSDP1's `use_orig_params`
    weights: dict[int, Any] = {id(each): each for each in model.parameters() if id(each) not in views} | flat
    for weight in (weight for weight in weights.values() if not is_lazy(weight)):
        sizes[weight.dtype] += (count := whole_size(weight))
        trained += count * weight.requires_grad
    inner = getattr(model, "_fsdp_wrapped_module", model)
    cast = next(filter(None, map(_cast_by_fsdp, modules)), None)
    return SeenModel(type(inner).__name__, sizes, trained, cast, frozenset(weights))


def _cast_by_fsdp(module: Any) -> torch.dtype | None:
    is_second = hasattr(type(module), "_get_fsdp_state")
    policy = module._get_fsdp_state()._mp_policy if is_second else vars(module).get("mixed_precision")
    return getattr(policy, "param_dtype", None)
