"""Makes meta tensors say that they are on the GPU or the CPU, and move between the two as real ones do."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch._C import TensorBase
from torch.nn.parameter import is_lazy
from torch.utils._device import DeviceContext

from oomcheck.meta.cards import card_named, card_of
from oomcheck.meta.layouts import like, suggested_format
from oomcheck.meta.state import current, slot
from oomcheck.meta.storage import Device, Storage, device_of, is_meta, local_part, new_tensor, storage_of
from oomcheck.meta.symbolic.sizes import node_of
from oomcheck.meta.values import reading
from oomcheck.meta.values.numbers import UnknownFloat
from oomcheck.meta.values.recipes import Origin, define, known_tensor, really, symbols_in
from oomcheck.patching import patch, patch_all, wrap
from oomcheck.trace.labels import Category, Phase
from oomcheck.tracing.patches import data_ptr
from oomcheck.tracing.patches.cards import CopyToCard
from oomcheck.tracing.patches.sparse import Sparse

aten = torch.ops.aten
_true_device = TensorBase.device.__get__  # type: ignore[attr-defined]
_data: Any = TensorBase.data


def _device(device: torch.device) -> Device:
    if device.type == "meta":
        return Device.META
    return Device.CPU if device.type == "cpu" else Device.GPU


def _seen_device(tensor: Tensor) -> torch.device:
    if not is_meta(tensor):
        return _true_device(tensor)
    device = device_of(tensor)
    return torch.device("cuda", card) if device is Device.GPU and (card := card_of(tensor)) else device.value


def as_meta(tensor: Tensor, *, with_values: bool = True) -> Tensor:
    """A real CPU tensor as one that only seems to be there, with the same values."""
    if is_meta(tensor):
        return tensor
    source, buffer = known_tensor(tensor) if with_values else None, Storage(None, None, Device.CPU)
    buffer.value = source and source.recipe
    with torch._C._DisableTorchDispatch():
        layout = source.layout if source else like(tensor, None, None)
        return new_tensor(layout, buffer.take_host_memory(layout), True)


def _to(self: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    """`Tensor.to`, between the devices that the job sees."""
    if is_lazy(self):
        _set_data(self, _to(local_part(self), *args, **kwargs))
        return self
    if type(self) is Sparse:
        return self.moved(*args, copy=copy, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and isinstance(args[0], int):
        args = (torch.device("cuda", args[0]), *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    flags = [value for value in args if isinstance(value, bool)]
    if len(flags) == 2:
        args, copy = args[:-1], flags[1]
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    dtype, target = dtype or self.dtype, device_of(self) if device is None else _device(device)
    if target is Device.GPU and device is not None and device.type == "cuda":
        if self.layout != torch.strided:
            return Sparse.of(self).moved(device, dtype)
        if device_of(self) is not Device.GPU:
            return aten._to_copy.default(self, dtype=dtype, device=device, memory_format=memory_format)
        if card_named(device) != card_of(self):
            return CopyToCard.apply(self, card_named(device), dtype, memory_format)
    if target is device_of(self):
        same_format = memory_format in (None, torch.preserve_format) or suggested_format(self) == memory_format
        if dtype == self.dtype and same_format and not copy:
            return self
        return aten._to_copy.default(self, dtype=dtype, memory_format=memory_format)
    if target is not Device.META:
        return aten._to_copy.default(self, dtype=dtype, device=target.value, memory_format=memory_format)
    return torch.empty(self.shape, dtype=dtype, device="meta").requires_grad_(
        self.requires_grad and torch.is_grad_enabled()
    )


def _type(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        with really():
            name = TensorBase.type(torch.empty(0, dtype=self.dtype))
        return name.replace("torch.", "torch.cuda.") if self.is_cuda else name
    if isinstance(dtype, torch.dtype):
        return _to(self, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    return _to(self, "cuda" if ".cuda." in name else "cpu", getattr(torch, name.rpartition(".")[2]).dtype)


def _pass_label_on(old: Tensor, new: Tensor) -> None:
    """Passes a weight's label on to the new tensor that an optimizer gives it in place of writing to it."""
    before, after = storage_of(old).allocation, storage_of(new).allocation
    if before and after and before.actual.category is Category.PARAMETERS and not after.actual.label:
        weight, allocation = before.actual, after.actual
        allocation.label, allocation.category = weight.label, weight.category
        allocation.site = allocation.site._replace(module=weight.site.module)


def _set_data(self: Tensor, value: Tensor) -> None:
    """The setter of `Tensor.data`, which can also turn a real tensor into a meta one."""
    stepping = slot.tracing is not None and slot.tracing.recorder.phase is Phase.OPTIMIZER
    if stepping and type(self) is torch.nn.Parameter and type(value) is Tensor and is_meta(self) and is_meta(value):
        _pass_label_on(self, value)
    if is_meta(self) or not is_meta(value):
        _data.__set__(self, as_meta(value) if is_meta(self) else value)
        return
    twin = value.detach().requires_grad_(self.requires_grad)
    twin.__class__, twin.__dict__ = type(self), dict(self.__dict__)
    with torch._C.DisableTorchFunction():
        torch.utils.swap_tensors(self, twin)


def _deepcopy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if id(self) not in memo:
        memo[id(self)] = twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
    return memo[id(self)]


def _format(self: Tensor, spec: str) -> str:
    """Formats a meta tensor. An integer is read, as it may go into an expert's name; a float only goes into a log."""
    if self.dim():
        return repr(self)
    return format(1.0 if self.is_floating_point() else int(reading.item(self)), spec)


def _numbers(data: Any) -> list[Any]:
    """The items of nested lists, flattened.

    One stands for a whole list of plain ones, since a collator hands over every token of a dataset.
    """
    if not isinstance(data, list | tuple):
        return [data]
    if set(map(type, data)) <= {int, float, bool}:
        return list(data[:1])
    return [number for item in data for number in _numbers(item)]


def _from_symbols(data: Any, dtype: torch.dtype | None) -> Tensor:
    """A tensor of symbolic numbers, whose values stay symbolic. With a guessed number among them, they are unknown."""

    def values(item: Any, shape: dict[str, int]) -> Any:
        if isinstance(item, list | tuple):
            return [values(each, shape) for each in item]
        return node_of(item).evaluate(shape) if isinstance(item, SymInt) else item

    symbols, shape = symbols_in(data), current().shape
    with really():
        example = _tensor(values(data, {**dict.fromkeys(symbols, 1), **shape}), dtype=dtype)
    tensor = reading.on_cpu(example.shape, example.dtype)
    if not symbols <= shape.keys():
        return tensor
    return define(tensor, lambda scenario: _tensor(values(data, dict(scenario.shape))), symbols, Origin.CONSTANT)


_tensor = torch.tensor


def _default_device() -> torch.device:
    """The default device, read from the stack of function modes.

    PyTorch's own finds the device's index by making a tensor, which would come back here.
    """
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    chosen = next((mode.device for mode in modes if isinstance(mode, DeviceContext)), Device.CPU.value)
    return torch.device("cuda", card_named(chosen)) if chosen.type == "cuda" else chosen


def _make_tensor(data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False, **_: Any) -> Tensor:
    """`torch.tensor`, for data that may hold symbolic sizes, unknown numbers or meta tensors."""
    if device is None and not isinstance(data, Tensor):
        device = _default_device()
        if slot.tracing is None and device.type == "cpu":  # as in a dataset, which makes several for each sample
            return _tensor(data, dtype=dtype, requires_grad=requires_grad)
    numbers = _numbers(data)
    if isinstance(data, Tensor):
        return _to(data.detach(), device=device, dtype=dtype, copy=True).requires_grad_(requires_grad)
    if any(isinstance(number, Tensor) and is_meta(number) for number in numbers):
        data = _read_tensors(data)
        numbers = _numbers(data)
    if any(isinstance(number, SymInt) for number in numbers) and not any(isinstance(n, SymFloat) for n in numbers):
        made = _from_symbols(data, dtype)
    else:
        made = _tensor(data, dtype=dtype, device="cpu")
        if slot.tracing and any(type(number) is UnknownFloat for number in numbers):
            made = reading.on_cpu(made.shape, made.dtype)
    return _to(made, device=device).requires_grad_(requires_grad)


def _read_tensors(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return [_read_tensors(item) for item in data]
    return data.item() if isinstance(data, Tensor) else data


def _make_as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    if isinstance(data, Tensor):
        return _to(data, device=device, dtype=dtype)
    return _make_tensor(data, dtype=dtype, device=device)


def _new_tensor(self: Tensor, data: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    return _make_tensor(data, dtype=dtype or self.dtype, device=self.device if device is None else device, **options)


def _make_wrapper(cls: type, *args: Any, **options: Any) -> Tensor:
    """Makes a wrapper subclass on the meta device in place of the card.

    A subclass takes the device of the tensor that it wraps, and autograd would ask the driver about a CUDA one.
    """
    on_card = options.get("device") is not None and torch.device(options["device"]).type == "cuda"
    make: Any = TensorBase._make_wrapper_subclass
    return make(cls, *args, **{**options, "device": "meta"} if on_card else options)


def _from_dlpack(original: Any, source: Any, *args: Any, copy: bool | None = None, **options: Any) -> Any:
    if not (isinstance(source, Tensor) and is_meta(source)):
        return original(source, *args, **options, **({} if copy is None else {"copy": copy}))
    return _to(source.detach(), device=options.get("device"), copy=bool(copy))


def _for_meta(name: str, replacement: Callable[..., Any], *, subclasses: bool = False) -> None:
    """Replaces a method of `Tensor` for plain meta tensors and parameters.

    With `subclasses`, also for subclasses that only add attributes and hold their own values.
    """
    original = getattr(Tensor, name)

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_plain = subclasses and type(self).__torch_dispatch__ is Tensor.__torch_dispatch__
        ours = is_meta(self) and (is_plain or type(self) in (Tensor, torch.nn.Parameter))
        return (replacement if ours else original)(self, *args, **kwargs)

    patch(Tensor, name, method)


def install() -> None:
    patches: dict[str, Any] = {
        "device": property(_seen_device),
        "is_cuda": property(lambda self: device_of(self) is Device.GPU),
        "is_cpu": property(lambda self: device_of(self) is Device.CPU),
        "is_meta": property(lambda self: device_of(self) is Device.META),
        "data": property(_data.__get__, _set_data),
        "get_device": lambda self: card_of(self) if self.is_cuda else -1,
        "to": _to,
        "cuda": lambda self, device=None, non_blocking=False, **options: _to(self, card_named(device), **options),
        "cpu": lambda self, **options: _to(self, "cpu", **options),
        "type": _type,
        "type_as": lambda self, other: _to(self, other),
        "new_tensor": _new_tensor,
        "pin_memory": lambda self, device=None: self,
        "_make_wrapper_subclass": staticmethod(_make_wrapper),
    }
    patch_all(Tensor, patches)
    _for_meta("item", reading.item)
    _for_meta("tolist", reading.as_list, subclasses=True)
    _for_meta("numpy", lambda self, **_: reading.as_array(self), subclasses=True)
    _for_meta("data_ptr", data_ptr.data_ptr)
    _for_meta("share_memory_", lambda self: self)
    _for_meta("__deepcopy__", _deepcopy)
    _for_meta(
        "__repr__", lambda self, **_: f"tensor(..., size={tuple(self.shape)}, device='{self.device}')", subclasses=True
    )
    _for_meta("__format__", _format, subclasses=True)
    for owner in (torch, torch.utils.dlpack):
        wrap(owner, "from_dlpack", _from_dlpack)
    patch_all(torch, {"tensor": _make_tensor, "as_tensor": _make_as_tensor, "get_default_device": _default_device})
