"""Loads safetensors files onto the device that is asked for, and writes ones that only list their tensors."""

import json
import os
import struct
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oomcheck.integrations import checkpoints
from oomcheck.meta.state import slot
from oomcheck.meta.storage import is_meta, local_part
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.reading import on_cpu
from oomcheck.patching import patch, patch_on_import, when_imported, wrap_on_import

_LISTED = "tensors without their bytes"
"""The key of the metadata that has the dtype and shape of each tensor that was saved without its bytes."""
_LARGEST_READ = 1 << 20
"""A floating-point tensor with more elements is taken for weights, and is not read."""


def _save(original: Any, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """A file's bytes, which only list the tensors if any is traced.

    The real writer would hand our made-up addresses to Rust.
    """
    if not any(is_meta(local_part(tensor)) for tensor in tensors.values()):
        return original(tensors, metadata)
    listed = {name: [str(each.dtype).removeprefix("torch."), *map(hint, each.shape)] for name, each in tensors.items()}
    header = json.dumps({"__metadata__": {**(metadata or {"format": "pt"}), _LISTED: json.dumps(listed)}}).encode()
    return struct.pack("<Q", len(header)) + header


def _save_file(tensors: Mapping[str, Tensor], filename: Any, metadata: Any = None, **_: Any) -> None:
    from safetensors.torch import save

    with open(filename, "wb") as file:
        file.write(save(dict(tensors), metadata))


def _save_model(model: nn.Module, filename: Any, metadata: Any = None, **_: Any) -> None:
    """Saves a model's state dict, with tied weights written once."""
    once = {id(tensor): (name, tensor.detach()) for name, tensor in model.state_dict(keep_vars=True).items()}
    _save_file(dict(once.values()), filename, metadata)


class _Slice:
    def __init__(self, tensor: Tensor, device: torch.device, real: Any) -> None:
        self._tensor, self._device, self._real = tensor, device, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self._tensor[index].to(self._device)


class _Opened:
    """What `safe_open` gives. The file is mapped on the CPU, so that the tracer sees each move to a card."""

    def __init__(self, real: Any, device: torch.device) -> None:
        self._real, self._device = real, device
        self.listed = json.loads((real.metadata() or {}).get(_LISTED, "{}"))

    def __enter__(self) -> "_Opened":
        return self

    def __exit__(self, *error: Any) -> None:
        self._real.__exit__(*error)

    def metadata(self) -> dict[str, str] | None:
        return {key: text for key, text in (self._real.metadata() or {}).items() if key != _LISTED} or None

    def keys(self) -> list[str]:
        return sorted(self.listed) or self._real.keys()

    def offset_keys(self) -> list[str]:
        return list(self.listed) or self._real.offset_keys()

    def _on_cpu(self, name: str) -> Tensor:
        if name in self.listed:
            dtype, *shape = self.listed[name]
            return on_cpu(shape, getattr(torch, dtype))
        mapped = self._real.get_tensor(name)
        is_weights = mapped.is_floating_point() and mapped.numel() > _LARGEST_READ
        return on_cpu(mapped.shape, mapped.dtype) if is_weights else mapped

    def get_tensor(self, name: str) -> Tensor:
        return self._on_cpu(name).to(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._on_cpu(name), self._device, None if self.listed else self._real.get_slice(name))


def _device(device: Any) -> torch.device:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")


def _open(original: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
    if not slot.tracing or framework not in ("pt", "torch", "pytorch"):
        return original(filename, framework, device, **options)
    slot.tracing.ranks.siblings.loads_late |= slot.tracing.started and _device(device).type == "cuda"
    checkpoints.exists(os.fspath(filename))
    opened = _Opened(original(filename, framework, "cpu"), _device(device))
    if opened.listed:
        checkpoints.keep_for_siblings(os.fspath(filename))
    return opened


def _load_file(original: Any, filename: Any, device: Any = "cpu", **options: Any) -> Any:
    if not checkpoints.exists(os.fspath(filename)):
        return checkpoints.missing(os.fspath(filename), _device(device))
    return original(filename, device, **options)


def _load_model(model: nn.Module, filename: Any, strict: bool = True, device: Any = "cpu", **_: Any) -> Any:
    from safetensors.torch import load_file

    return model.load_state_dict(load_file(filename, device), strict=False)


def install_loading() -> None:
    wrap_on_import("safetensors", "safe_open", _open)
    when_imported("safetensors.torch", lambda module: patch(module, "safe_open", sys.modules["safetensors"].safe_open))
    wrap_on_import("safetensors.torch", "load_file", _load_file)
    patch_on_import("safetensors.torch", "load_model", _load_model)


def install_saving() -> None:
    wrap_on_import("safetensors.torch", "save", _save)
    patch_on_import("safetensors.torch", "save_file", _save_file)
    patch_on_import("safetensors.torch", "save_model", _save_model)
