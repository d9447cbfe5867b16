"""Lets a script save tensors that have no memory. The files are valid, tiny, and in the guard's scratch space."""

import json
import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from oomcheck.meta.state import untraced
from oomcheck.meta.storage import is_meta
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.patching import patch, patch_on_import, wrap

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _reduce(original: Any, tensor: Tensor, protocol: int) -> Any:
    """Pickles one element, expanded to the tensor's shape, where PyTorch would make every byte."""
    if type(tensor) is not Tensor or not is_meta(tensor):
        return original(tensor, protocol)
    shape = [hint(size) for size in tensor.shape]
    with untraced():
        return original(torch.ones((), dtype=tensor.dtype).expand(shape), protocol)


def _address(original: Any, storage: Any) -> int:
    """Every meta storage is at 0, which would make all weights of one size look tied."""
    return (1 << 62) + (id(storage.buffer) << 12) if hasattr(storage, "buffer") else original(storage)


def _safetensors(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """A file with no tensors. The real writer would hand our made-up addresses to Rust."""
    header = json.dumps({"__metadata__": dict(metadata or {"format": "pt"})}).encode()
    return struct.pack("<Q", len(header)) + header


def _save_safetensors(tensors: Mapping[str, Tensor], filename: Any, metadata: Any = None, **_: Any) -> None:
    with open(filename, "wb") as file:
        file.write(_safetensors(tensors, metadata))


def _save_model(model: torch.nn.Module, filename: Any, metadata: Any = None, **_: Any) -> None:
    _save_safetensors({}, filename, metadata)


def _as_json(original: Any, encoder: json.JSONEncoder, value: Any) -> Any:
    return hint(value) if type(value) in _SYMBOLIC else original(encoder, value)


def install() -> None:
    # A metric that was computed from a batch's size, or from a count on the card, is saved as a plain number.
    wrap(json.JSONEncoder, "default", _as_json)
    for kind in _SYMBOLIC:
        patch(kind, "__reduce_ex__", lambda number, _: (type(hint(number)), (hint(number),)))
        for name in ("__copy__", "__deepcopy__"):  # additions, without which a copy would go through the above
            setattr(kind, name, lambda number, *_: number)
    wrap(Tensor, "__reduce_ex__", _reduce)
    wrap(UntypedStorage, "data_ptr", _address)
    for name, replacement in (("save", _safetensors), ("save_file", _save_safetensors), ("save_model", _save_model)):
        patch_on_import("safetensors.torch", name, replacement)
