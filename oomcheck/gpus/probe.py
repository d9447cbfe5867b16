"""Prints the first visible CUDA device as one line of JSON. It runs as a script, in a process of its own.

The driver library is asked first. Where it lacks the calls, the CUDA runtime is asked, and PyTorch last.
"""

import ctypes
import json
import sys
from typing import Any

# The numbers of these attributes are the same in the driver and the runtime.
ATTRIBUTES = {"multiprocessors": 16, "major": 75, "minor": 76}
INTEGRATED = 18
MEMINFO = "/proc/meminfo"
OUT_OF_MEMORY, NO_DEVICE = 2, 100


class CudaError(Exception):
    def __init__(self, call: str, code: int) -> None:
        super().__init__("CUDA sees no device" if code == NO_DEVICE else f"{call} returned CUDA error {code}")
        self.code = code


class NvmlMemory(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint),
        *((name, ctypes.c_ulonglong) for name in ("total", "reserved", "free", "used")),
    )


def call(library: ctypes.CDLL, name: str, *arguments: Any) -> None:
    if code := getattr(library, name)(*arguments):
        raise CudaError(name, code)


def read(library: ctypes.CDLL, name: str, kind: Any, *arguments: Any) -> int:
    """Makes a call whose first argument receives the answer."""
    answer = kind()
    call(library, name, ctypes.byref(answer), *arguments)
    return int(answer.value)


def free_and_total(library: ctypes.CDLL, name: str) -> tuple[int, int]:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call(library, name, ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


def held_by_others(driver: ctypes.CDLL, device: int) -> int | None:
    """What is in use before this process has a context, if NVML can tell."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        bus, handle = ctypes.create_string_buffer(32), ctypes.c_void_p()
        memory = NvmlMemory(version=ctypes.sizeof(NvmlMemory) | 2 << 24)
        call(driver, "cuDeviceGetPCIBusId", bus, len(bus), device)
        call(nvml, "nvmlInit_v2")
        call(nvml, "nvmlDeviceGetHandleByPciBusId_v2", bus, ctypes.byref(handle))
        call(nvml, "nvmlDeviceGetMemoryInfo_v2", handle, ctypes.byref(memory))
    except (OSError, AttributeError, CudaError):
        return None
    # On a MIG slice NVML answers for the whole card, which says nothing about the slice.
    whole = read(driver, "cuDeviceTotalMem_v2", ctypes.c_size_t, device) > 0.75 * memory.total
    return memory.used if whole else None


def held_on_host(total: int) -> int | None:
    """What others hold of a card that shares the host's memory, if the system can tell.

    CUDA's free memory is then `MemFree`, which leaves out the page cache although the kernel gives that up on demand
    (unslothai/unsloth#10704). `MemAvailable` includes it.
    """
    try:
        with open(MEMINFO, encoding="ascii") as file:
            available = next(int(line.split()[1]) * 1024 for line in file if line.startswith("MemAvailable:"))
    except (OSError, StopIteration):
        return None
    return max(total - available, 0)


def is_integrated(driver: ctypes.CDLL, device: int) -> bool:
    try:
        return bool(read(driver, "cuDeviceGetAttribute", ctypes.c_int, INTEGRATED, device))
    except CudaError:
        return False


def ask_driver(driver: ctypes.CDLL) -> dict[str, Any]:
    call(driver, "cuInit", 0)
    device, name = read(driver, "cuDeviceGet", ctypes.c_int, 0), ctypes.create_string_buffer(256)
    call(driver, "cuDeviceGetName", name, len(name), device)
    facts = {key: read(driver, "cuDeviceGetAttribute", ctypes.c_int, n, device) for key, n in ATTRIBUTES.items()}
    total = read(driver, "cuDeviceTotalMem_v2", ctypes.c_size_t, device)
    facts["integrated"] = is_integrated(driver, device)
    others, free = held_on_host(total) if facts["integrated"] else held_by_others(driver, device), None
    if others is None:  # only a context can ask what is free
        try:
            context = read(driver, "cuDevicePrimaryCtxRetain", ctypes.c_void_p, device)
            call(driver, "cuCtxSetCurrent", ctypes.c_void_p(context))
            free = free_and_total(driver, "cuMemGetInfo_v2")[0]
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            free = 0
    return {**facts, "name": name.value.decode(errors="replace"), "total": total, "free": free, "others": others}


def ask_runtime(runtime: ctypes.CDLL) -> dict[str, Any]:
    if not read(runtime, "cudaGetDeviceCount", ctypes.c_int):
        raise CudaError("cudaGetDeviceCount", NO_DEVICE)
    properties = ctypes.create_string_buffer(8192)  # its layout changes between releases, but the name comes first
    call(runtime, "cudaGetDeviceProperties", properties, 0)
    facts = {key: read(runtime, "cudaDeviceGetAttribute", ctypes.c_int, n, 0) for key, n in ATTRIBUTES.items()}
    free, total = free_and_total(runtime, "cudaMemGetInfo")
    return {**facts, "name": properties.value.decode(errors="replace"), "total": total, "free": free, "others": None}


def ask_torch() -> dict[str, Any]:
    import torch

    if not torch.cuda.is_available():
        raise CudaError("torch.cuda.is_available", NO_DEVICE)
    device, (free, total) = torch.cuda.get_device_properties(0), torch.cuda.mem_get_info(0)
    facts = {"multiprocessors": device.multi_processor_count, "major": device.major, "minor": device.minor}
    facts["integrated"] = bool(device.is_integrated)
    others = held_on_host(total) if facts["integrated"] else None
    return {**facts, "name": device.name, "total": total, "free": free, "others": others}


def ask() -> dict[str, Any]:
    """The facts of the first visible device, or an `error` that says why there are none."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return {"error": "no NVIDIA driver is installed"}
    try:
        for way in (ask_driver, ask_runtime):
            try:
                return way(library)
            except AttributeError:  # the library does not export a call
                continue
        return ask_torch()
    except CudaError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    print(json.dumps(ask()))
