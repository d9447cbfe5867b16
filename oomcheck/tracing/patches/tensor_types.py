"""The older ways to make a tensor on the card: `torch.cuda.FloatTensor` and its kin, and a default tensor type."""

import functools
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._C import TensorBase

from oomcheck.meta.state import slot
from oomcheck.patching import patch, wrap

_NAMES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def _on_card(dtype: torch.dtype, *args: Any, device: Any = None) -> Tensor:
    """A tensor as `torch.cuda.FloatTensor` and its kin make it. Numbers are sizes, and anything else is the values."""
    device = "cuda" if device is None else device
    if all(isinstance(each, int | SymInt) for each in args) or isinstance(args[0], torch.Size):
        return torch.empty(*args or [0], dtype=dtype, device=device)
    return torch.as_tensor(args[0], dtype=dtype, device=device)


class _TensorType(type):
    dtype: torch.dtype

    def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
        return _on_card(cls.dtype, *args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_cuda and value.dtype == cls.dtype


def _new(cls: type, *args: Any, **kwargs: Any) -> Any:
    is_on_card = cls is Tensor and slot.tracing is not None and slot.tracing.kept.get(_new)
    return (
        _on_card(torch.get_default_dtype(), *args, **kwargs) if is_on_card else TensorBase.__new__(cls, *args, **kwargs)
    )


def _set_default(original: Any, kind: Any) -> None:
    kind = functools.reduce(getattr, kind.split(".")[1:], torch) if isinstance(kind, str) else kind
    if slot.tracing is None:
        original(kind)
        return
    slot.tracing.kept[_new] = kind.is_cuda
    torch.set_default_dtype(kind.dtype)
    torch.set_default_device("cuda" if kind.is_cuda else None)
    patch(Tensor, "__new__", staticmethod(_new))


def install() -> None:
    for name in (f"{name}Tensor" for name in _NAMES):
        members = {"dtype": getattr(torch, name).dtype, "is_cuda": True, "is_sparse": False, "layout": torch.strided}
        patch(torch.cuda, name, _TensorType(name, (), {**members, "__module__": "torch.cuda"}))
    wrap(torch, "set_default_tensor_type", _set_default)
