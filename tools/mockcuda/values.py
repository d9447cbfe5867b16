"""Gives integer, boolean and one-element tensors on the mock GPU, and small floats made of them, their true values.

No kernel runs on the mock, so a branch such as `if mask.all()` would read stale memory and could take a
path that no GPU takes. The mock's device memory is host memory, so the same call is repeated on CPU views
of it. A function mode does this without changing what autograd or the allocator do.
"""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from tools.mockcuda import is_mock

SIZED_BY_VALUES = {"masked_select", "nonzero", "argwhere", "unique", "unique_consecutive", "bincount"}
LARGEST, LARGEST_FLOAT = 1 << 24, 1 << 22


def is_small(tensor: torch.Tensor) -> bool:
    discrete = not tensor.is_floating_point() and not tensor.is_complex()
    most = LARGEST if discrete else LARGEST_FLOAT if type(tensor) is torch.Tensor else 1
    return 0 < tensor.numel() <= most and not tensor.requires_grad


def tracked(tensor: torch.Tensor) -> bool:
    """Several floats are true only if they were computed from true values, as an additive mask is."""
    plain = tensor.numel() == 1 or not (tensor.is_floating_point() or tensor.is_complex())
    return is_small(tensor) and (plain or getattr(tensor.untyped_storage(), "is_true", False))


def on_host(value: Any) -> Any:
    if isinstance(value, torch.device) or (isinstance(value, str) and value.startswith("cuda")):
        return "cpu"
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    storage = value.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=value.dtype)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())


def tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def sized_by_values(name: str, args: tuple[Any, ...], given: list[torch.Tensor]) -> bool:
    if not any(t.is_cuda for t in given):
        return False
    if name == "__getitem__":
        return any(t.dtype == torch.bool and t.is_cuda for t in tensors(args[1:]))
    if name == "repeat_interleave":
        return len(given) > 1
    return name in SIZED_BY_VALUES or (name == "where" and len(args) == 1)


class TrueValues(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        given = tensors((args, kwargs))
        reads_values = not (name.endswith("_like") or name.startswith("new_"))
        known = not reads_values or all(tracked(t) for t in given if t.is_cuda)
        sized = sized_by_values(name, args, given)
        if sized and not known:
            raise NotImplementedError(f"the mock GPU cannot tell the size of what {name} returns here")
        if not known and (name == "__setitem__" or name[-1:] == "_" != name[-2:-1]) and is_small(given[0]):
            given[0].untyped_storage().is_true = False
        if name in ("__get__", "__set__") or not known:
            return func(*args, **kwargs)

        def repeat_on_host() -> Any:
            return on_host(args[0]) if name == "cuda" else func(*tree_map(on_host, args), **tree_map(on_host, kwargs))

        if sized:
            return tree_map(lambda t: self.__torch_function__(torch.Tensor.cuda, types, (t,)), repeat_on_host())
        result = func(*args, **kwargs)
        outputs = tensors(result)
        if name == "__setitem__" and args[0].is_cuda:
            repeat_on_host()
        elif outputs and all(t.is_cuda and is_small(t) for t in outputs):
            shared = {t.untyped_storage().data_ptr() for t in given}
            for output, truth in zip(outputs, tensors(repeat_on_host()), strict=False):
                if output.untyped_storage().data_ptr() not in shared:
                    on_host(output).copy_(truth)
                    output.untyped_storage().is_true = "empty" not in name
        return result


def true_values() -> AbstractContextManager[object]:
    """A real card computes them itself, and its memory cannot be read from the host."""
    return TrueValues() if is_mock() else nullcontext()
