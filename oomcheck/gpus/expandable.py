"""Where `expandable_segments:True` has an effect.

PyTorch ignores it in builds without the driver API, as those for Windows are (c10/cuda/CUDAAllocatorConfig.cpp). It
can fail under WSL 2 (pytorch/pytorch#192330) and on Jetson (unslothai/unsloth-zoo#1235).
"""

from oomcheck.gpus.gpu import Gpu, Platform

_CAVEATS: dict[Platform, str] = {
    "unknown": "Linux only",
    "linux": "",
    "windows": "PyTorch ignores it on Windows",
    "wsl": "it can fail under WSL",
    "jetson": "it can fail on Jetson",
}


def has_expandable_segments(gpu: Gpu) -> bool:
    """Whether PyTorch heeds the option on this card. If not, it must be neither offered nor replayed."""
    return gpu.platform != "windows"


def expandable_caveat(gpu: Gpu) -> str:
    """What to put after advice to turn the option on: a space and a remark in brackets, or nothing if it works."""
    caveat = _CAVEATS[gpu.platform]
    return f" ({caveat})" if caveat else ""
