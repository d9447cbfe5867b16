"""Parameters are never really made, and their initial values are not drawn."""

from typing import Any

import torch
from torch import Tensor

from oomcheck.meta.state import slot, untraced
from oomcheck.meta.storage import Device, device_of, is_meta, unknown
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.patching import patch, wrap
from oomcheck.tracing.patches.tensor import as_meta

_INITIALISERS = """
    uniform normal trunc_normal xavier_uniform xavier_normal kaiming_uniform kaiming_normal orthogonal sparse dirac
"""
_DRAWN, _MOST_DRAWN = "initial values drawn", 1 << 23
_LARGEST_READ = 1 << 16
"""The most elements of a float parameter whose values are kept.

Set-up code may read a small table, but copying the values of every weight would be much of a trace's time.
"""


def _initialise(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Stands for a function of `nn.init`, and draws nothing for a meta tensor.

    Small weights use up their random numbers all the same, so that the job's later draws are the true ones.
    """
    if not is_meta(tensor):
        return function(tensor, *args, **kwargs)
    tracing = slot.tracing
    if tracing and type(tensor) in (Tensor, torch.nn.Parameter) and device_of(tensor) is Device.CPU:
        tracing.kept[_DRAWN] = drawn = tracing.kept.get(_DRAWN, 0) + hint(tensor.numel())
        if drawn <= _MOST_DRAWN:
            with untraced():
                function(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), *args, **kwargs)
    return unknown(tensor) if type(tensor) is Tensor else tensor


def install() -> None:
    new: Any = torch.nn.Parameter.__new__

    def make(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        if slot.tracing is not None and type(data) in (Tensor, torch.nn.Parameter):
            data = as_meta(data, with_values=not data.is_floating_point() or data.numel() <= _LARGEST_READ)
        return new(cls, data, requires_grad)

    patch(torch.nn.Parameter, "__new__", make)
    for name in _INITIALISERS.split():
        wrap(torch.nn.init, f"{name}_", _initialise)
