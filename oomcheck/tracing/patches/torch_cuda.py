"""`torch.cuda` without a GPU: it describes the target card, and its streams choose the allocator's pool."""

import itertools
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch

from oomcheck.cuda.rules import cudnn_version, threads_per_multiprocessor
from oomcheck.guesses import stated
from oomcheck.meta.cards import card_count, card_named, note_context
from oomcheck.meta.state import current, slot
from oomcheck.meta.storage import Device
from oomcheck.patching import patch, patch_all

_OF_MEMORY = ("memory_allocated", "memory_reserved", "memory_stats")
_KINDS_OF_BYTES = ("allocated", "reserved", "active", "inactive_split", "requested")
_OTHER_STATISTICS = (
    *(f"num_{name}" for name in ("alloc_retries", "ooms", "device_alloc", "device_free", "sync_all_streams")),
    *map(
        ".".join,
        itertools.product(
            ("allocation", "segment", "active", "inactive_split", *(f"{kind}_bytes" for kind in _KINDS_OF_BYTES)),
            ("all", "small_pool", "large_pool"),
            ("current", "peak", "allocated", "freed"),
        ),
    ),
)


class Event:
    cuda_event, device = 0, Device.GPU.value

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = synchronize = __init__

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: "Event") -> float:
        return 1.0


class Stream:
    device, device_index, priority = Device.GPU.value, 0, 0
    device_type = int(torch._C._autograd.DeviceType.CUDA)  # type: ignore[call-overload]

    def __init__(self, device: Any = None, *args: Any, stream_id: int | None = None, **kwargs: Any) -> None:
        if stream_id is None:
            note_context(device)
        numbers = current().kept.setdefault("streams", itertools.count(1)) if stream_id is None else iter([stream_id])
        self.stream_id = self.cuda_stream = next(numbers)
        self._outer: list[int] = []

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id

    def __enter__(self) -> "Stream":
        self._outer.append(current().recorder.stream)
        _set_stream(self)
        return self

    def __exit__(self, *error: Any) -> None:
        current().recorder.stream = self._outer.pop()

    def synchronize(self, *other: Any) -> None:
        pass

    wait_event = wait_stream = synchronize

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False


class _StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream:
            self.stream.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self.stream:
            self.stream.__exit__()


def _set_stream(stream: Stream) -> None:
    current().recorder.stream = stream.stream_id


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """Stands for `torch.Generator`.

    One for the card is a CPU generator under another name: a CPU-only build cannot make the real one.
    """

    device = Device.GPU.value

    def __new__(cls, device: Any = "cpu") -> Any:
        on_card = device is not None and torch.device(device).type == "cuda"
        return super().__new__(cls) if on_card else torch._C.Generator()


class _Properties(SimpleNamespace):
    """A card's properties.

    Libraries often ask only for the capability, so the name and the capacity count as read when they are used.
    """

    name = gcnArchName = property(lambda self: _name())
    total_memory = property(lambda self: _total())


def _properties(device: Any = None) -> SimpleNamespace:
    """The target card's properties. Those that the catalogue lacks tune speed, not memory, and are an A100's."""
    gpu = current().gpu
    return _Properties(
        major=gpu.capability[0],
        minor=gpu.capability[1],
        multi_processor_count=gpu.multiprocessors,
        max_threads_per_multi_processor=threads_per_multiprocessor(),
        uuid="",
        is_integrated=0,
        is_multi_gpu_board=0,
        warp_size=32,
        regs_per_multiprocessor=65536,
        max_threads_per_block=1024,
        **dict.fromkeys(("pci_bus_id", "pci_device_id", "pci_domain_id"), 0),
        clock_rate=1_410_000,
        memory_clock_rate=1_215_000,
        memory_bus_width=5120,
        L2_cache_size=40 << 20,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=163 << 10,
        shared_memory_per_multiprocessor=164 << 10,
    )


def _name(device: Any = None) -> str:
    return current().read_card("name")


def _total() -> int:
    return current().read_card("capacity_bytes")


def _memory_info(device: Any = None) -> tuple[int, int]:
    """What is free if the allocator caches nothing. A job that sizes its work by that does no more on a card."""
    tracing = current()
    tracing.guess(stated("The job asks how much memory is free, and is told all that its tensors leave."))
    note_context(device)
    held = _allocated(device)
    return max(_total() - tracing.read_card("overhead_bytes") - held, 0), _total()


def _allocated(device: Any = None) -> int:
    return slot.tracing.recorder.held[card_named(device)] if slot.tracing else 0


def _most_allocated(device: Any = None) -> int:
    return slot.tracing.recorder.most_held[card_named(device)] if slot.tracing else 0


def _reset_peak(device: Any = None) -> None:
    if slot.tracing:
        slot.tracing.recorder.most_held[card_named(device)] = _allocated(device)


def _memory_stats(device: Any = None) -> dict[str, int]:
    """Stands for `torch.cuda.memory_stats`.

    Reserved memory is only known to the replay, so the job is told that nothing is cached.
    """
    figures = {"current": _allocated(device), "peak": _most_allocated(device)}
    kinds = ("allocated", "reserved", "active", "requested")
    known = {f"{kind}_bytes.all.{when}": size for kind in kinds for when, size in figures.items()}
    return defaultdict(int, dict.fromkeys(_OTHER_STATISTICS, 0) | known)


def _constant(value: Any) -> Any:
    return lambda *args, **kwargs: value


def _is_available() -> bool:
    return slot.tracing is not None


def install() -> None:
    shared = {
        "is_available": _is_available,
        "device_count": card_count,
        "synchronize": lambda device=None: note_context(device),
        "current_stream": lambda device=None: Stream(stream_id=current().recorder.stream),
        "set_stream": _set_stream,
        "empty_cache": lambda: current().recorder.empty_cache(),
    }
    ignored = (
        "_lazy_init _lazy_call init manual_seed manual_seed_all seed seed_all set_rng_state "
        "set_rng_state_all reset_accumulated_memory_stats ipc_collect"
    )
    cuda = {
        **shared,
        **dict.fromkeys(("initial_seed", "utilization"), _constant(0)),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), _allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), _most_allocated),
        **dict.fromkeys(
            ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"), _reset_peak
        ),
        **dict.fromkeys(ignored.split(), _constant(None)),
        "memory_stats": _memory_stats,
        "memory_summary": _constant(""),
        "get_rng_state_all": lambda: [torch.get_rng_state()] * torch.cuda.device_count(),
        "is_initialized": _is_available,
        "is_current_stream_capturing": _constant(False),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or _properties().major >= 8,
        "get_device_properties": _properties,
        "get_device_name": _name,
        "get_device_capability": lambda device=None: current().gpu.capability,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "mem_get_info": _memory_info,
        "default_stream": lambda device=None: Stream(stream_id=0),
        "stream": lambda stream: _StreamContext(stream),
        "StreamContext": _StreamContext,
        "Stream": Stream,
        "Event": Event,
    }
    accelerator = {
        **{name: value for name, value in shared.items() if hasattr(torch.accelerator, name)},  # 2.6 has fewer
        "current_accelerator": _constant(torch.device("cuda")),
    }
    cudnn = {
        "is_available": _constant(True),
        "version": lambda: int("{}{:02}{:02}".format(*cudnn_version())),
        "is_acceptable": lambda tensor: tensor.is_cuda,
    }
    for module, patches in ((torch.cuda, cuda), (torch.accelerator, accelerator), (torch.backends.cudnn.m, cudnn)):  # type: ignore[attr-defined]
        patch_all(module, patches)
    for part in (torch.cuda.random, torch.cuda.memory):  # where most of these are defined, and also called
        patch_all(part, {name: value for name, value in cuda.items() if name in vars(part)})
    patch_all(torch.accelerator, {name: cuda[name] for name in vars(torch.accelerator) if name.endswith(_OF_MEMORY)})
    for name in ("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit"):
        vars(torch._C).setdefault(name, _constant(0))  # a CPU build lacks them, and `cudnn.flags` calls them
    patch(torch._C, "_get_accelerator", _constant(torch.device("cuda")))
    patch_all(torch, {"Generator": _Generator, "Stream": Stream, "Event": Event})
    patch(torch.cuda, "default_generators", (_Generator("cuda"),) * 16)
    vars(torch._C)["_cuda_getCurrentRawStream"] = lambda device: current().recorder.stream  # a CPU build lacks it
    patch_all(torch.cuda.nvtx, {"range_push": _constant(0), "range_pop": _constant(0)})
    patch(torch.cuda, "amp.common.amp_definitely_not_available", _constant(False))
    patch(torch.Tensor, "record_stream", _constant(None))
