"""The parts of PyTorch that a job meets outside its steps: loading weights, and TorchScript."""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from oomcheck.cuda.rules import TORCH
from oomcheck.integrations.no_weights import NoWeights, no_weights
from oomcheck.patching import patch, patch_on_import, wrap
from oomcheck.tracing.annotator import annotator


def _load_state_dict(
    original: Any, module: nn.Module, state_dict: Any, strict: bool = True, assign: bool = False
) -> Any:
    """Copying into the weights allocates nothing, so that is left out. With `assign` they are replaced."""
    if isinstance(state_dict, NoWeights):
        state_dict.stand_for(module)
    elif assign:
        original(module, state_dict, strict=False, assign=True)
    return nn.modules.module._IncompatibleKeys([], [])


def _script(function: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript cannot take symbolic sizes, so the Python that it would compile runs in its place."""
    if isinstance(function, nn.Module):  # a class of its own, so that a copy of the module does not call the original
        kind = type(function)
        function.__class__ = type(kind.__name__, (kind,), {"forward": _script(kind.forward)})
    if not inspect.isroutine(function):
        return function

    @functools.wraps(function)
    def scripted(*args: Any, **kwargs: Any) -> Any:
        with annotator().scripted(function.__qualname__):
            return function(*args, **kwargs)

    return scripted


def install() -> None:
    if TORCH >= (2, 15):  # `torch.jit.script` is gone by 2.16, and fvcore still calls it as it is imported
        vars(torch.jit).setdefault("script", _script)
    patch(torch, "jit.script", _script)


def skip_weights() -> None:
    patch(torch, "hub.load_state_dict_from_url", no_weights)
    patch_on_import("torch.utils.model_zoo", "load_url", no_weights)
    wrap(nn.Module, "load_state_dict", _load_state_dict)
