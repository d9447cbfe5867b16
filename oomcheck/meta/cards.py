"""Which of a process's cards a tensor is on, and an operator runs on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import Tracing, slot
from oomcheck.meta.storage import Device, is_meta, local_part, storage_of
from oomcheck.processes import visible_cards


def card_count() -> int:
    """What `torch.cuda.device_count` gives."""
    if slot.tracing is None:
        return 1
    cards = slot.tracing.cards
    if cards.visible is None or not slot.tracing.recorder.most_ever_held:
        cards.visible = len(visible_cards())
    return min(cards.count, cards.visible or cards.count)


def card_of(tensor: Tensor) -> int:
    return storage_of(local_part(tensor)).card


def card_named(device: torch.device | str | int | None) -> int:
    """The index of the card that a device names. `cuda` with no index is the current card."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return index if index is not None else slot.tracing.cards.current if slot.tracing else 0


def note_context(device: torch.device | str | int | None) -> None:
    """Notes the first line that makes a CUDA context on the first card without making a tensor."""
    if slot.tracing and not card_named(device):
        slot.tracing.cards.context_line = slot.tracing.cards.context_line or current_line()


def running_card() -> torch.device:
    """The card of the operator that is being traced."""
    return torch.device("cuda", slot.tracing.recorder.card if slot.tracing else 0)


def follow(tracing: Tracing, tensors: Sequence[Tensor], device: torch.device | None) -> None:
    """Tells the recorder which card an operator runs on. If C++ gives only the meta device, the latest card stays."""
    recorder = tracing.recorder
    if device is not None and device.type == "cuda":
        recorder.card = card_named(device)
        tracing.cards.are_several_used |= recorder.card != 0
    elif tracing.cards.are_several_used:
        storages = (storage_of(tensor) for tensor in tensors if is_meta(tensor))
        recorder.card = next((storage.card for storage in storages if storage.device is Device.GPU), recorder.card)
