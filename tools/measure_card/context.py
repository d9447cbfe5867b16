"""The card, and the memory that a process takes outside PyTorch's allocator."""

import os
import platform
import subprocess
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from tools.measure_card.allocations import operand
from tools.measure_card.isolation import Row
from tools.mockcuda import is_mock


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


def describe(_: slice) -> Iterator[Row]:
    card = torch.cuda.get_device_properties(0)
    yield {
        "name": card.name,
        "mock": is_mock(),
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
_REAL_STAGES: dict[str, Callable[[], torch.Tensor]] = {
    "half convolution": lambda: functional.conv2d(*[operand(64, 64, side, side, dtype="float16") for side in (56, 3)]),
    "sort": lambda: operand(64, 5000).sort().values.cumsum(1).softmax(1).topk(10).values,
    "fourier": lambda: torch.fft.rfft(operand(8, 400)).abs(),
    "cusolver": lambda: torch.linalg.svdvals(operand(64, 64) + torch.eye(64, device="cuda")),
    "cusparse": lambda: torch.sparse.mm(torch.eye(64, device="cuda").to_sparse(), operand(64, 64)),
    "special function": lambda: torch.lgamma(operand(8) + 1),
    "compiled": lambda: torch.compile(lambda data: data.sin().cos())(operand(4096)),
    "nccl": lambda: _reduced(operand(8)),
}
"""What the mock GPU cannot run, or has no reason to."""


def _reduced(tensor: torch.Tensor) -> torch.Tensor:
    """On a group of one rank, whose sockets stay on loopback."""
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.distributed.all_reduce(tensor.detach())
    return tensor


def _growth(loading: str) -> Iterator[Row]:
    """`outside_bytes` holds other processes too; `nvidia_smi_idle_mib` tells how much they had."""
    os.environ["CUDA_MODULE_LOADING"] = loading
    idle = _nvidia_smi("memory.used")
    for stage, forward in (_STAGES if is_mock() else _STAGES | _REAL_STAGES).items():
        forward().sum().backward()
        yield {"after": stage, **outside(), "nvidia_smi_idle_mib": _ours(idle)}


def outside() -> Row:
    """What the card holds beside this process's allocator, and what nvidia-smi shows."""
    torch.cuda.synchronize()
    (free, total), reserved = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
    shown = _ours(_nvidia_smi("memory.used"))
    return {"outside_bytes": total - free - reserved, "reserved_bytes": reserved, "nvidia_smi_mib": shown}


def lazy(_: slice) -> Iterator[Row]:
    return _growth("LAZY")


def eager(_: slice) -> Iterator[Row]:
    return _growth("EAGER")
