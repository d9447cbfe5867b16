"""The card, and the memory that a process takes outside PyTorch's allocator."""

import os
import platform
import subprocess
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from tools.measure_card.allocations import operand
from tools.measure_card.isolation import Row


def _nvidia_smi(field: str) -> dict[str, str]:
    """The field of each card by its UUID. Empty where there is no nvidia-smi."""
    command = ["nvidia-smi", f"--query-gpu=uuid,{field}", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    return {uuid.removeprefix("GPU-"): value for uuid, _, value in (line.partition(", ") for line in lines)}


def _ours(by_uuid: dict[str, str]) -> str | None:
    return by_uuid.get(str(torch.cuda.get_device_properties(0).uuid)) if by_uuid else None


def describe() -> Iterator[Row]:
    card = torch.cuda.get_device_properties(0)
    yield {
        "name": card.name,
        "mock": "mockcuda" in os.environ.get("LD_PRELOAD", ""),
        "capacity_bytes": card.total_memory,
        "capability": [card.major, card.minor],
        "multiprocessors": card.multi_processor_count,
        "driver": _ours(_nvidia_smi("driver_version")),
        "system": platform.system(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "allocator": os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF"),
    }


_STAGES: dict[str, Callable[[], torch.Tensor]] = {
    "first kernel": lambda: operand(8) + 1,
    "cublas": lambda: operand(256, 256) @ operand(256, 256),
    "convolution": lambda: functional.conv2d(operand(8, 16, 32, 32), operand(16, 16, 3, 3)),
    "attention": lambda: functional.scaled_dot_product_attention(*[operand(2, 4, 128, 64, dtype="float16")] * 3),
    "recurrent": lambda: torch.nn.LSTM(64, 64, device="cuda")(operand(16, 4, 64))[0],
}


def _growth(loading: str) -> Iterator[Row]:
    """`outside_bytes` holds other processes too; `nvidia_smi_idle_mib` tells how much they had."""
    os.environ["CUDA_MODULE_LOADING"] = loading
    idle, stages = _nvidia_smi("memory.used"), []
    for stage, forward in _STAGES.items():
        forward().sum().backward()
        torch.cuda.synchronize()
        (free, total), reserved = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
        shown = _ours(_nvidia_smi("memory.used"))
        stages.append(
            {
                "after": stage,
                "outside_bytes": total - free - reserved,
                "reserved_bytes": reserved,
                "nvidia_smi_mib": shown,
            }
        )
    yield {"loading": loading, "nvidia_smi_idle_mib": _ours(idle), "stages": stages}


def lazy() -> Iterator[Row]:
    return _growth("LAZY")


def eager() -> Iterator[Row]:
    return _growth("EAGER")
