"""A `device_map` that spreads a model over several cards: transformers chooses the places, and accelerate moves it."""

from importlib import import_module
from typing import Any

import torch
from torch import nn

from oomcheck.guesses import doubt
from oomcheck.integrations import placement
from oomcheck.patching import require
from oomcheck.tracing.annotator import annotator

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def spreads(device_map: Any) -> bool:
    if isinstance(device_map, dict):
        return len(set(device_map.values())) > 1
    return isinstance(device_map, str) and device_map in _STRATEGIES and torch.cuda.device_count() > 1


def names_a_card(device_map: Any) -> bool:
    """Whether a map that does not spread the model puts it on a card."""
    return device_map is not None and str(only_card(device_map)) not in ("cpu", "meta")


def only_card(device_map: Any) -> Any:
    """The device of a map that does not spread the model."""
    place = next(iter(device_map.values())) if isinstance(device_map, dict) else device_map
    return 0 if isinstance(place, str) and place in _STRATEGIES else place


def spread(model: nn.Module, device_map: Any, max_memory: dict[Any, Any] | None) -> None:
    """Loads each part of the model onto the card that the map, or the strategy that it names, gives that part."""
    if isinstance(device_map, str):
        capacity = torch.cuda.get_device_properties(0).total_memory
        room = max_memory or {**dict.fromkeys(range(torch.cuda.device_count()), capacity), "cpu": 2**50}
        choose = require(import_module("transformers.modeling_utils"), "_get_device_map")
        device_map = choose(model, device_map, room, None)
    if {"cpu", "disk"} & set(map(str, device_map.values())):
        annotator().guess(
            doubt(
                "The `device_map` leaves part of the model off the cards, and that part is counted on the last card, "
                "since accelerate's offloading is not traced.",
                "Give the job cards that hold the whole model.",
                key="gpu.count",
            )
        )
        last = next((place for place in reversed(device_map.values()) if str(place) not in ("cpu", "disk")), 0)
        device_map = {name: last if str(place) in ("cpu", "disk") else place for name, place in device_map.items()}
    state = model.state_dict(keep_vars=True)
    for place in dict.fromkeys(device_map.values()):
        starts = tuple(f"{name}.".lstrip(".") for name, own in device_map.items() if own == place)
        with torch.cuda.device(place):
            placement.load_weights({name: tensor for name, tensor in state.items() if f"{name}.".startswith(starts)})
    keys = getattr(model, "_skip_keys_device_placement", None)
    import_module("accelerate").dispatch_model(model, device_map, skip_keys=keys)
