"""The parts of `torch.cuda` that watch or tune a card and allocate nothing: its recorder, profiler and sensors."""

import functools
from typing import Any

import torch

from oomcheck.guesses import stated
from oomcheck.meta.state import current
from oomcheck.patching import patch_present
from oomcheck.tracing.compiler.triton_kernels import forget_values

_SENSORS = ("memory_usage", "temperature", "power_draw", "clock_rate", "get_sync_debug_mode")


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _nested(flat: dict[str, int]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        *outer, last = name.split(".")
        functools.reduce(lambda level, key: level.setdefault(key, {}), outer, nested)[last] = value
    return nested


def _compile_kernel(kernel_source: str, kernel_name: str, *_: Any, **__: Any) -> Any:
    current().guess(stated(f"The kernel `{kernel_name}` is not run. It is taken to allocate nothing."))

    def launch(grid: Any = None, block: Any = None, args: Any = None, *_: Any, **__: Any) -> None:
        forget_values(args or ())

    vars(launch)["set_shared_memory_config"] = _nothing
    return launch


def _allocate(size: int, device: Any = None, stream: Any = None) -> int:
    block = torch.empty(size, dtype=torch.uint8, device="cuda" if device is None else device)
    current().kept["block", id(block)] = block
    return id(block)


def _give_back(address: int) -> None:
    del current().kept["block", address]


def install() -> None:
    recorder: dict[str, Any] = {
        "_record_memory_history": _nothing,
        "_snapshot": lambda *_, **__: {"segments": [], "device_traces": [[]]},
        "memory_snapshot": lambda *_, **__: [],
        "memory_stats_as_nested_dict": lambda device=None: _nested(torch.cuda.memory_stats(device)),
        "list_gpu_processes": lambda *_, **__: "",
        "caching_allocator_alloc": _allocate,
        "caching_allocator_delete": _give_back,
    }
    others = {
        **{name: lambda *_, **__: 0 for name in (*_SENSORS, "current_blas_handle")},
        "device_memory_used": lambda device=None: torch.cuda.memory_allocated(device),
        "can_device_access_peer": lambda device, peer_device: device != peer_device,
        "set_sync_debug_mode": _nothing,
        "_compile_kernel": _compile_kernel,
    }
    patch_present(torch.cuda.memory, recorder)
    patch_present(torch.cuda, recorder | others)
    patch_present(torch, dict.fromkeys(("_cufft_clear_plan_cache", "_cufft_set_plan_cache_max_size"), _nothing))
    patch_present(torch.cuda.profiler, dict.fromkeys(("start", "stop"), _nothing))
    patch_present(torch.cuda.nvtx, dict.fromkeys(("mark", "range_start", "range_end"), _nothing))
    twins = {"get_memory_info": "mem_get_info", "current_device_idx": "current_device", "set_device_idx": "set_device"}
    patch_present(torch.accelerator, {name: getattr(torch.cuda, twin) for name, twin in twins.items()})
