"""Lets a script save tensors that have no memory. The files are tiny, and in the guard's scratch space."""

import functools
import json
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from oomcheck.integrations import checkpoints, safetensors
from oomcheck.meta.layouts import Layout
from oomcheck.meta.state import slot, untraced
from oomcheck.meta.storage import Device, device_of, is_meta, storage_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import really
from oomcheck.patching import patch, wrap, wrap_on_import
from oomcheck.trace.labels import OUTSIDE_STEPS, Category, Phase

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_WIDEST_ELEMENT = 16
_STATE_DICTS, _FSDP = "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp:FullyShardedDataParallel"
_CALLS = {
    Phase.SAVE: (
        *("torch:save", "torch:nn.Module.state_dict", f"{_FSDP}.optim_state_dict", f"{_FSDP}.full_optim_state_dict"),
        *(f"{_STATE_DICTS}:get_{part}state_dict" for part in ("", "model_", "optimizer_")),
    ),
    Phase.LOAD: (
        *("torch:load", "torch:nn.Module.load_state_dict", "torch:optim.Optimizer.load_state_dict"),
        *(f"{_STATE_DICTS}:set_{part}state_dict" for part in ("", "model_", "optimizer_")),
        "safetensors.torch:load_file",
    ),
}
_tokens: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()
"""The real storage that is written for each of ours, so that tied weights stay tied. The pickler keeps it alive."""


def _token_for(tensor: Tensor, device: torch.device) -> UntypedStorage:
    """A few real bytes, whose tag has the device and the size of the whole storage behind the tensor."""
    allocation = storage_of(tensor).allocation
    size = hint(allocation.actual.request.size if allocation else Layout.of(tensor).nbytes)
    key = tensor.untyped_storage()._cdata, size
    if (token := _tokens.get(key)) is None:
        token = _tokens[key] = torch.zeros(_WIDEST_ELEMENT, dtype=torch.uint8).untyped_storage()
        vars(token).update(tag=checkpoints.hollow_tag(device, size), stand_in=tensor)
    return token


def _reduce(original: Any, tensor: Tensor, protocol: int) -> Any:
    """Pickles the tensor's true layout on a token, where PyTorch would make every byte."""
    if type(tensor) is not Tensor or not is_meta(tensor) or device_of(tensor) is Device.META:
        return original(tensor, protocol)
    device = tensor.device
    layout = hint(tensor.storage_offset()), tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride()))
    with untraced(), really():
        rebuild, arguments = original(torch.empty(0, dtype=tensor.dtype).set_(_token_for(tensor, device)), protocol)
    return rebuild, (arguments[0], *layout, tensor.requires_grad, *arguments[5:])


def _tag(original: Any, storage: Any) -> str:
    return getattr(storage, "tag", None) or original(storage)


def _address(original: Any, storage: Any) -> int:
    """A distinct address for each of our storages.

    Every meta storage is at 0, which would make all weights of one size look tied.
    """
    return (1 << 62) + (id(storage.buffer) << 12) if hasattr(storage, "buffer") else original(storage)


def _as_json(original: Any, encoder: json.JSONEncoder, value: Any) -> Any:
    return hint(value) if type(value) in _SYMBOLIC else original(encoder, value)


def _in_phase(phase: Phase, original: Any, *args: Any, **kwargs: Any) -> Any:
    if not slot.tracing or slot.tracing.recorder.phase in OUTSIDE_STEPS or len(slot.tracing.recorder.modules) > 1:
        return original(*args, **kwargs)
    recorder = slot.tracing.recorder
    before, (recorder.phase, recorder.category) = (recorder.phase, recorder.category), (phase, Category.OTHER)
    try:
        return original(*args, **kwargs)
    finally:
        recorder.phase, recorder.category = before


def install() -> None:
    for phase, targets in _CALLS.items():
        for module, _, name in (target.partition(":") for target in targets):
            wrap_on_import(module, name, functools.partial(_in_phase, phase))
    # A metric that was computed from a batch's size, or from a count on the card, is saved as a plain number.
    wrap(json.JSONEncoder, "default", _as_json)
    for kind in _SYMBOLIC:
        patch(kind, "__reduce_ex__", lambda number, _: (type(hint(number)), (hint(number),)))
        for name in ("__copy__", "__deepcopy__"):  # additions, without which a copy would go through the above
            setattr(kind, name, lambda number, *_: number)
    wrap(Tensor, "__reduce_ex__", _reduce)
    wrap(torch.serialization, "location_tag", _tag)
    wrap(UntypedStorage, "data_ptr", _address)
    safetensors.install_saving()
