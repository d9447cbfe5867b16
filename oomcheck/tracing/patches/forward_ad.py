"""Forward-mode differentiation, as in `torch.func.jvp`, compiles a few of PyTorch's formulas when it is first used."""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad

from oomcheck.meta.state import untraced
from oomcheck.patching import patch, require, wrap


def _with_torchscript(load: Callable[[], None]) -> None:
    """It needs their graphs, which the stand-in for `torch.jit.script` does not make."""
    stand_in = torch.jit.script
    patch(torch.jit, "script", require(torch.jit, "_script.script"))
    try:
        with untraced():
            load()
    finally:
        patch(torch.jit, "script", stand_in)


def install() -> None:
    wrap(forward_ad, "_maybe_load_decompositions", _with_torchscript)
