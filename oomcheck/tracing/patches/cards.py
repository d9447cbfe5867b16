"""A process that uses several cards: the current one, copies between them, and `nn.DataParallel`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors

from oomcheck.meta.cards import card_named, card_of
from oomcheck.meta.state import current, slot
from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.patching import patch, patch_all, patch_present, wrap
from oomcheck.trace.labels import GATHER
from oomcheck.tracing.annotator import annotator


class CopyToCard(torch.autograd.Function):
    """Copies a tensor to another card, and its gradient back.

    Autograd sees one meta device, so by itself it would leave the gradient on the card of the copy.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, card: int, dtype: torch.dtype, memory_format: Any) -> Tensor:
        ctx.card, ctx.dtype = card_of(tensor), tensor.dtype
        device = torch.device("cuda", card)
        return torch.ops.aten._to_copy.default(tensor, dtype=dtype, device=device, memory_format=memory_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient.to(ctx.card, ctx.dtype), None, None, None


def _current_card() -> int:
    return card_named(None)


def _index_of(device: Any) -> int:
    """The index of the card that a device names, or -1 if it is no card."""
    is_card = device >= 0 if isinstance(device, int) else device is not None and torch.device(device).type == "cuda"
    return card_named(device) if is_card else -1


def _set_card(device: Any) -> None:
    if slot.tracing and (index := _index_of(device)) >= 0:
        slot.tracing.cards.current, slot.tracing.cards.is_chosen = index, True


class _OnCard:
    def __init__(self, device: Any) -> None:
        self._device, self._outer = device, 0
        self.idx = _index_of(device)

    def __enter__(self) -> None:
        self._outer = _current_card()
        _set_card(self._device)

    def __exit__(self, *error: Any) -> None:
        _set_card(self._outer)


def _group_by_card(group: Callable[..., Any], lists: Any, with_indices: bool = False) -> Any:
    """Groups an optimizer's tensors by card and dtype. PyTorch does that in C++, which sees only the meta device."""
    grouped: dict[Any, Any] = {}
    for (_, dtype), (columns, indices) in group(lists, with_indices).items():
        if not (slot.tracing and slot.tracing.cards.are_several_used):
            grouped[columns[0][0].device, dtype] = columns, indices
            continue
        devices = [tensor.device for tensor in columns[0]]
        for device in dict.fromkeys(devices):
            own = [
                [item for item, on in zip(items, devices, strict=False) if on == device]
                for items in (*columns, indices)
            ]
            grouped[device, dtype] = own[:-1], own[-1]
    return grouped


# What follows does what torch/csrc/cuda/comm.cpp does, with copies that the tracer sees.


def _scatter(
    tensor: Tensor, devices: Sequence[int], chunk_sizes: Sequence[int] | None = None, dim: int = 0, streams: Any = None
) -> tuple[Tensor, ...]:
    chunks = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    copies = []
    for chunk, card, stream in zip(chunks, devices, streams or [None] * len(devices), strict=False):
        with torch.cuda.stream(stream):
            copies.append(chunk.to(card))
    return tuple(copies)


def _gather(tensors: Sequence[Tensor], dim: int = 0, destination: int | None = None) -> Tensor:
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    device = torch.device("cpu") if destination == -1 else torch.device("cuda", card_named(destination))
    with annotator().section(GATHER):
        gathered = torch.empty(shape, dtype=tensors[0].dtype, device=device)
    if is_meta(gathered):
        storage_of(gathered).value = None
    return gathered


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int = 10 << 20
) -> list[list[Tensor]]:
    copies: list[dict[int, Tensor]] = [{} for _ in devices[1:]]
    for chunk in _take_tensors(tensors, buffer_size):
        flat = _flatten_dense_tensors(chunk)
        for card, made in zip(devices[1:], copies, strict=True):
            parts = _unflatten_dense_tensors(flat.to(card), chunk)
            made.update({id(tensor): part.data for tensor, part in zip(chunk, parts, strict=True)})
    return [list(tensors), *([made[id(tensor)] for tensor in tensors] for made in copies)]


def _one_after_another(
    parallel: Any, replicas: Sequence[Any], inputs: Sequence[Any], options: Sequence[Any]
) -> list[Any]:
    """Runs `DataParallel`'s replicas in turn. Each allocates on its own card alone, so the order changes nothing."""
    outputs = []
    for replica, args, kwargs, card in zip(replicas, inputs, options, parallel.device_ids, strict=False):
        with _OnCard(card):
            outputs.append(replica(*args, **kwargs))
    return outputs


def install() -> None:
    cuda = {"current_device": _current_card, "set_device": _set_card, "device": _OnCard}
    patch_all(torch.cuda, {**cuda, "device_of": lambda tensor: _OnCard(tensor.device)})
    accelerator = {"current_device_index": _current_card, "set_device_index": _set_card, "device_index": _OnCard}
    patch_present(torch.accelerator, accelerator)
    wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_by_card)
    parallel = torch.nn.parallel
    patch_all(parallel.comm, {"scatter": _scatter, "gather": _gather, "broadcast_coalesced": _broadcast_coalesced})
    # NCCL adds up into the result, with no buffer of PyTorch's.
    patch_all(parallel.comm.nccl, {"is_available": lambda tensors: True, "reduce": lambda *args, **kwargs: None})
    patch(
        parallel,
        "_functions._get_stream",
        lambda device: current().kept.setdefault(("scatter", device), torch.cuda.Stream()),
    )
    patch(parallel.DataParallel, "parallel_apply", _one_after_another)
