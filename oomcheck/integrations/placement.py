"""What `from_pretrained` allocates when a `device_map` or a quantiser has it load straight onto the card."""

from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from oomcheck.trace.labels import Category
from oomcheck.tracing.annotator import annotator


def _checkpoint_order(name: str) -> list[tuple[int, Any]]:
    """The key by which weights are loaded in turn, as transformers' `dot_natural_key`."""
    return [(0, int(part)) if part.isdigit() else (1, part) for part in name.split(".")]


def nothing_amiss() -> dict[str, list[str]]:
    """What `output_loading_info` gives for a checkpoint that suits its model."""
    return {key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")}


def widen(model: nn.Module, names: Collection[str]) -> None:
    """Casts to fp32 the weights whose paths hold one of these names."""
    for path, weight in model.named_parameters():
        if any(fnmatchcase(path, f"*{name}*") for name in names):
            weight.data = weight.data.float()


def load_onto_card(
    model: nn.Module, quantised: Mapping[int, Callable[[], None]] | None = None, quantised_bytes: float = 1
) -> None:
    load_weights(model.state_dict(keep_vars=True), quantised, quantised_bytes)
    nn.Module.cuda(model)


def load_weights(
    state: Mapping[str, Any], quantised: Mapping[int, Callable[[], None]] | None = None, quantised_bytes: float = 1
) -> None:
    """Moves the weights to the card, in the order and with the blocks of `from_pretrained`.

    `quantised` has, by the id of a weight, what puts it on the card with so many bytes for each element. transformers'
    `caching_allocator_warmup` first takes and frees one block for all that a card gets. The weights are then cut from
    that segment, so one that is dropped later, as by an upcast, leaves a hole that is never released.
    """
    quantised = quantised or {}
    weights: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in state.items():
        if isinstance(tensor, Tensor):
            weights.setdefault(id(tensor), (name, tensor))
    total = sum(
        tensor.numel() * (quantised_bytes if key in quantised else tensor.element_size())
        for key, (_, tensor) in weights.items()
    )
    with annotator().section("warm-up block of from_pretrained", Category.PARAMETERS):
        torch.empty(int(total // 2), dtype=torch.float16, device="cuda")
    for _, tensor in sorted(weights.values(), key=lambda named: _checkpoint_order(named[0])):
        if id(tensor) in quantised:
            quantised[id(tensor)]()
        elif isinstance(tensor, nn.Parameter):
            tensor.data = tensor.data.cuda()
