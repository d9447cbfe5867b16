"""Stands in for a checkpoint that is not read, or is not there."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from oomcheck.meta.state import slot


class NoWeights(OrderedDict[str, Any]):
    """A state dict that has every entry, each of which is such a stand-in too."""

    def __init__(self, device: torch.device | None = None, held: list[Tensor] | None = None) -> None:
        super().__init__()
        self._device, self._held = device, [] if held is None else held
        self.is_on_card = device is not None and device.type == "cuda"

    def __missing__(self, key: str) -> "NoWeights":
        return NoWeights(self._device, self._held)

    def _iterated(self) -> None:
        if self.is_on_card and slot.tracing:
            slot.tracing.part(Renamed).source = weakref.ref(self)

    def __iter__(self) -> Iterator[str]:
        self._iterated()
        return super().__iter__()

    def items(self) -> Any:
        self._iterated()
        return super().items()

    def keys(self) -> Any:
        self._iterated()
        return super().keys()

    def stand_for(self, module: nn.Module) -> None:
        """Allocates a copy of the module's weights if this checkpoint is on the card, for as long as it is kept."""
        if self.is_on_card:
            weights = (*module.parameters(), *module.buffers())
            self._held += [torch.empty(each.shape, dtype=each.dtype, device=self._device) for each in weights]


class Renamed:
    """A script that renames a stand-in's keys gets an empty dict, while the real one would hold the same tensors."""

    source: Callable[[], NoWeights | None] = staticmethod(lambda: None)
    """The latest stand-in on the card that the script went through, while it keeps that."""


def no_weights(*args: Any, map_location: Any = None, **kwargs: Any) -> NoWeights:
    """Takes the place of a function that loads a checkpoint. It lies on the CPU unless a device is named."""
    return NoWeights(torch.device(map_location if isinstance(map_location, str | torch.device) else "cpu"))
