"""Tells a script's own use of the meta device from PyTorch's C++ passing on the true device of our tensors."""

import sys
from types import FrameType

import torch

from oomcheck.locations import PACKAGE
from oomcheck.meta.backward import in_backward

_FACTORIES = frozenset(
    {
        "empty_like",
        "zeros_like",
        "empty",
        "zeros",
        "ones",
        "full",
        "arange",
        "rand",
        "randn",
        "empty_strided",
        "eye",
        "linspace",
        "tensor",
        "to",
    }
)


def asked_for_by_name() -> bool:
    """Whether the Python line that led to this operator makes tensors, as `torch.empty(device="meta")` does.

    DDP's reducer makes its buckets in C++, on the device that C++ sees, under a line that makes none.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    caller = frame and frame.f_back
    if caller is None or in_backward():
        return False
    code = caller.f_code
    if code.co_name == "__torch_function__":  # `with torch.device("meta")`
        return getattr(caller.f_locals.get("self"), "device", None) == torch.device("meta")
    names_meta = "meta" in code.co_consts or any(
        value == "meta" or (isinstance(value, torch.device) and value.type == "meta") for value in _arguments(caller)
    )
    return names_meta and (code.co_filename.startswith(PACKAGE) or not _FACTORIES.isdisjoint(code.co_names))


def _arguments(frame: FrameType) -> list[object]:
    values = list(frame.f_locals.values())
    values += [each for value in values if type(value) is dict and len(value) < 8 for each in value.values()]
    return [value for value in values if isinstance(value, str | torch.device)]
