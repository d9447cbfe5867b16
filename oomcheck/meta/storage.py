"""What stands behind a meta tensor: where its storage would be, and the allocation that ends when it dies."""

import functools
from enum import Enum
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._C import _functorch
from torch.nn.parameter import is_lazy
from torch.overrides import has_torch_function_unary

from oomcheck.meta.layouts import Layout
from oomcheck.meta.ledger import Ledger
from oomcheck.meta.recorder import RecordedAllocation, Recorder
from oomcheck.meta.state import slot
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.meta.symbolic.sym_nodes import Integer

META = torch.device("meta")
_is_meta = torch._C.TensorBase.is_meta.__get__  # type: ignore[attr-defined]
_shallow_copy = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]

# A storage of symbolic size costs eight times as much to make as one that is simply large enough.
_AMPLE = 1 << 56
_MOST_LAYOUTS = 4096


def is_meta(tensor: Tensor) -> bool:
    """Whether a tensor is really a meta one, whatever `Tensor.is_meta` is made to say.

    Function modes and subclasses are turned off, since they would ask the patched property again.
    """
    if not has_torch_function_unary(tensor):
        return _is_meta(tensor)
    with torch._C.DisableTorchFunction():
        return _is_meta(tensor)


class Device(Enum):
    """The device that the user's code sees."""

    GPU = torch.device("cuda", 0)
    CPU = torch.device("cpu")
    META = torch.device("meta")


class Storage:
    """What oomcheck knows of one of PyTorch's storages. It is an attribute of that storage, and so dies with it."""

    __slots__ = (
        "__weakref__",
        "allocation",
        "card",
        "classes",
        "device",
        "flat_weights",
        "host_bytes",
        "joined_along",
        "ledger",
        "most_set",
        "selected_from",
        "value",
    )

    def __init__(self, ledger: Ledger | None, allocation: Any, device: Device) -> None:
        self.ledger, self.allocation, self.device = ledger, allocation, device
        self.card = slot.tracing.recorder.card if slot.tracing else 0
        self.value: Any = None
        self.classes = 0
        """For the chances of a softmax or the places of a ranking, how many there are along its axis."""
        self.most_set: tuple[int, Size] | None = None
        """A step, and the most entries that can be other than zero in it."""
        self.selected_from: Any = None
        """A known tensor that holds every value of this one."""
        self.joined_along: int | None = None
        """The axis along which `cat` made this storage, if it did."""
        self.flat_weights, self.host_bytes = False, 0

    def note_use(self, recorder: Recorder) -> None:
        """Tells the recorder that an operator is about to read this storage.

        If a global cache has kept the storage from an earlier pass in this process, it is allocated anew.
        """
        if self.ledger is recorder:
            if recorder.on_use and self.allocation is not None and self.allocation.escapes:
                recorder.on_use(self.allocation)
        elif isinstance(self.allocation, RecordedAllocation):
            request = self.allocation.actual.request
            plain = request._replace(size=hint(request.size), shape=tuple(map(hint, request.shape)))
            self.ledger, self.allocation = recorder, recorder.allocate(plain)

    def take_host_memory(self, layout: Layout) -> "Storage":
        """Counts this storage as host memory if it stands for a CPU tensor that the job itself gets. Returns it."""
        if self.device is Device.CPU and slot.tracing and slot.tracing.ledger is slot.tracing.recorder:
            self.host_bytes = hint(layout.nbytes)
            slot.tracing.host.hold(self.host_bytes)
        return self

    def release(self) -> None:
        if self.allocation is not None and self.ledger is not None:
            self.ledger.free(self.allocation)
            self.allocation = None
        elif self.host_bytes and slot.tracing:
            slot.tracing.host.hold(-self.host_bytes)
            self.host_bytes = 0

    __del__ = release


def storage_of(tensor: Tensor) -> Storage:
    """The storage behind a meta tensor. One that C++ made without the dispatcher is taken to be on the GPU."""
    while _functorch.is_functorch_wrapped_tensor(tensor):  # as inside `vmap`
        tensor = _functorch.get_unwrapped(tensor)
    storage: Any = tensor.untyped_storage()
    try:
        return storage.buffer
    except AttributeError:
        storage.buffer = Storage(None, None, Device.GPU if slot.tracing else Device.META)
        return storage.buffer


def unknown(tensor: Tensor) -> Tensor:
    """The tensor, with all that was known of its values forgotten. One that was never filled would read as zeros."""
    if is_meta(tensor):
        storage = storage_of(tensor)
        storage.value = storage.most_set = None
    return tensor


def device_of(tensor: Tensor) -> Device:
    if not is_meta(tensor):
        return Device.CPU
    return storage_of(local_part(tensor)).device


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor."""
    if type(tensor) is Tensor:
        return tensor
    if is_lazy(tensor):
        with torch._C.DisableTorchFunctionSubclass():  # or a buffer's `data` would be lazy too
            return tensor.data
    return getattr(tensor, "_local_tensor", tensor)


def allocation_of(tensor: Tensor) -> RecordedAllocation | None:
    held = storage_of(local_part(tensor)).allocation if is_meta(tensor) else None
    return held and held.actual


def is_static(layout: Layout) -> bool:
    return not any(type(size) is SymInt for size in (*layout.shape, *layout.strides, layout.offset))


def new_tensor(layout: Layout, buffer: Storage, exact: bool) -> Tensor:
    """A meta tensor on a new storage. Call it with the dispatch mode off."""
    if exact:
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=META)
    else:
        sizes = tuple(
            [size.node if type(size) is SymInt else size for size in (*layout.shape, *layout.strides, layout.offset)]
        )
        tensor = _shallow_copy(_laid_out(sizes, layout.dtype, torch.is_inference_mode_enabled()))
        torch._functionalize_unsafe_set(tensor, torch.empty(_AMPLE, dtype=layout.dtype, device=META))  # type: ignore[attr-defined]
    tensor.untyped_storage().buffer = buffer  # type: ignore[attr-defined]
    return tensor


@functools.lru_cache(_MOST_LAYOUTS)
def _laid_out(sizes: tuple[Any, ...], dtype: torch.dtype, is_inference: bool) -> Tensor:
    """A tensor to copy, which is over ten times as quick as having PyTorch check symbolic sizes against a storage."""
    *numbers, offset = (size.value if isinstance(size, Integer) else size for size in sizes)
    rank = len(numbers) // 2
    return torch.empty(_AMPLE, dtype=dtype, device=META).as_strided_(numbers[:rank], numbers[rank:], offset)


def adopt(tensor: Tensor, donor: Tensor) -> Tensor:
    """Moves a tensor onto another's storage."""
    layout = Layout.of(donor)
    with torch._C._DisableTorchDispatch():
        return tensor.set_(donor.untyped_storage(), layout.offset, layout.shape, layout.strides)


def new_view(base: Tensor, layout: Layout) -> Tensor:
    """A view of the storage of `base` with this layout, whose dtype may differ."""
    if layout.dtype == base.dtype:
        return base.as_strided(layout.shape, layout.strides, layout.offset)
    view = torch.empty(0, dtype=layout.dtype, device=META)
    return view.set_(base.untyped_storage(), layout.offset, layout.shape, layout.strides)
