"""Forward-mode differentiation, as in `torch.func.jvp`, compiles a few of PyTorch's formulas when it is first used."""

from collections.abc import Callable
from unittest import mock

import torch
from torch.autograd import forward_ad

from oomcheck.meta.state import untraced
from oomcheck.patching import require, wrap
from oomcheck.tracing.patches.device_numbers import OWN_FACTORIES


def _with_torchscript(load: Callable[[], None]) -> None:
    """It needs their graphs, which the stand-in for `torch.jit.script` does not make."""
    script = require(torch.jit, "_script.script")
    with mock.patch.object(torch.jit, "script", script), mock.patch.multiple(torch, **OWN_FACTORIES), untraced():
        load()


def install() -> None:
    wrap(forward_ad, "_maybe_load_decompositions", _with_torchscript)
