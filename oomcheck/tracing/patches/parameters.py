"""Parameters are never really made, and their initial values are not drawn."""

from typing import Any

import torch
from torch import Tensor

from oomcheck.meta.state import slot
from oomcheck.meta.storage import is_meta
from oomcheck.patching import patch, wrap
from oomcheck.tracing.patches.tensor import as_meta

_INITIALISERS = """
    uniform normal trunc_normal xavier_uniform xavier_normal kaiming_uniform kaiming_normal orthogonal sparse dirac
"""
_LARGEST_READ = 1 << 16
"""Elements.

Set-up code may read a small table, but copying the values of every weight would be much of a trace's time.
"""


def _initialise(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor if is_meta(tensor) else function(tensor, *args, **kwargs)


def install() -> None:
    new: Any = torch.nn.Parameter.__new__

    def make(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        if slot.tracing is not None and type(data) in (Tensor, torch.nn.Parameter):
            data = as_meta(data, with_values=not data.is_floating_point() or data.numel() <= _LARGEST_READ)
        return new(cls, data, requires_grad)

    patch(torch.nn.Parameter, "__new__", make)
    for name in _INITIALISERS.split():
        wrap(torch.nn.init, f"{name}_", _initialise)
