"""A bare number as a device, as in `device=rank`. With no card, a CPU build of torch refuses it, and so does 2.6."""

from typing import Any

import torch
import torch.utils._device

from oomcheck.patching import patch, wrap

_FACTORIES = """
    arange empty empty_like empty_strided eye full full_like linspace ones ones_like rand rand_like randint randint_like
    randn randn_like randperm zeros zeros_like Tensor.new_empty Tensor.new_full Tensor.new_ones Tensor.new_zeros
"""
_device = torch.device
OWN_FACTORIES = {name: getattr(torch, name) for name in _FACTORIES.split() if "." not in name}
"""As PyTorch has them, which is how TorchScript knows them."""


class _AsDevice(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _device)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _device("cuda", *args) if len(args) == 1 and type(args[0]) is int else _device(*args, **kwargs)


def _on_numbered_card(make: Any, *args: Any, **kwargs: Any) -> Any:
    if type(kwargs.get("device")) is int:
        kwargs["device"] = _device("cuda", kwargs["device"])
    return make(*args, **kwargs)


def _parse_to(parse: Any, *args: Any, **kwargs: Any) -> Any:
    numbered = args and type(args[0]) is int
    return _on_numbered_card(parse, *(_device("cuda", args[0]), *args[1:]) if numbered else args, **kwargs)


def _takes_numbers() -> bool:
    try:
        return _device(0).type == "cuda"
    except RuntimeError:
        return False


def install() -> None:
    if _takes_numbers():
        return
    torch.utils._device._device_constructors()  # `with torch.device(...)` knows the factories by these, unwrapped
    patch(torch, "device", _AsDevice("device", (), {"__module__": "torch"}))
    wrap(torch._C._nn, "_parse_to", _parse_to)
    for name in _FACTORIES.split():
        wrap(torch, name, _on_numbered_card)
