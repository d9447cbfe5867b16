"""PyTorch as its compiler expects it. Dynamo knows torch's functions by identity, and has symbolic sizes of its own.

Meanwhile the tracer's tensors say that they are on the device that they stand for, at the traced shape.
"""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor, nn
from torch._C import TensorBase
from torch.utils._python_dispatch import _disable_current_modes

from oomcheck.cuda import autocast
from oomcheck.meta.storage import Storage, is_meta
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.patching import require
from oomcheck.tracing.compiler import autograd_engine

_OWNERS = (Tensor, SymInt, SymFloat, SymBool, torch.UntypedStorage, nn.Parameter, nn.Module, torch)
_ABSENT = object()
_originals: dict[tuple[Any, str], Any] = {}
_depth = [0]


@contextmanager
def noting_patches() -> Iterator[None]:
    """Notes the originals of what a block replaces in torch, for `unpatched` to put back."""
    before = [dict(vars(owner)) for owner in _OWNERS]
    yield
    for owner, earlier in zip(_OWNERS, before, strict=True):
        for name, value in vars(owner).items():
            imported = owner is torch and name not in earlier
            if earlier.get(name, _ABSENT) is not value and name != "__doc__" and not imported:
                _originals[owner, name] = earlier.get(name, _ABSENT)


def _put(owner: Any, name: str, value: Any) -> None:
    if name == "__class__":  # see `symbolic_numbers.install`
        namespace = gc.get_referents(owner.__dict__)[0]
        if value is _ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = value
        owner.__doc__ = owner.__doc__
    elif value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def traced_storage(tensor: Tensor) -> Storage | None:
    """A tensor's `Storage`, or None if the tensor is not the tracer's, as the compiler's fake ones are not."""
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not plain or not is_meta(tensor) or torch._is_functional_tensor(tensor) or not torch._C._has_storage(tensor):
        return None
    return getattr(tensor.untyped_storage(), "buffer", None)


def _placed(name: str, answer: Callable[[torch.device], Any]) -> property:
    """A property that answers from the device which a traced tensor stands for."""
    true = getattr(TensorBase, name).__get__
    return property(lambda self: answer(held.device.value) if (held := traced_storage(self)) else true(self))


def _sized(true: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method so that a traced tensor gives plain sizes, those at the traced shape."""

    @functools.wraps(true)  # Dynamo knows a method by its name
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = true(self, *args, **kwargs)
        if not traced_storage(self):
            return result
        return type(result)(map(hint, result)) if isinstance(result, tuple) else hint(result)

    return method


def _bytes_held(storage: Any) -> int:
    held = getattr(storage, "buffer", None)
    return hint(held.allocation.actual.request.size) if held and held.allocation else storage.nbytes()


_DISGUISES: dict[tuple[Any, str], Any] = {
    (Tensor, "device"): _placed("device", lambda device: device),
    (Tensor, "is_cuda"): _placed("is_cuda", lambda device: device.type == "cuda"),
    (Tensor, "is_cpu"): _placed("is_cpu", lambda device: device.type == "cpu"),
    (Tensor, "is_meta"): _placed("is_meta", lambda device: device.type == "meta"),
    (Tensor, "shape"): property(_sized(TensorBase.shape.__get__)),  # type: ignore[attr-defined]
    **{(Tensor, name): _sized(getattr(TensorBase, name)) for name in ("size", "stride", "storage_offset", "numel")},
    (torch.UntypedStorage, "size"): _bytes_held,
    (torch.autograd, "_engine_run_backward"): autograd_engine.run_backward,
    (autocast, "_eligible"): lambda value: False,  # fake CUDA tensors get PyTorch's own autocast
}


def is_unpatched() -> bool:
    return bool(_depth[0])


@contextmanager
def unpatched() -> Iterator[None]:
    """Runs a block with torch's own functions put back and the dispatch mode off."""
    if is_unpatched():
        yield
        return
    wanted = {**_originals, **_DISGUISES}
    for owner, name in _DISGUISES:
        require(owner, name)
    ours = {(owner, name): vars(owner).get(name, _ABSENT) for owner, name in wanted}
    _depth[0] = 1
    for (owner, name), value in wanted.items():
        _put(owner, name, value)
    try:
        with _disable_current_modes():
            yield
    finally:
        for (owner, name), value in ours.items():
            _put(owner, name, value)
        _depth[0] = 0
