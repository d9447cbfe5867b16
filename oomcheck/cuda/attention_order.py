"""The order in which PyTorch tries its attention kernels, which a job may set and which differs on Hopper."""

import os
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from oomcheck.cuda.rules import TORCH, capability, cudnn_version
from oomcheck.meta.state import current, slot
from oomcheck.patching import wrap

_USUAL = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.OVERRIDEABLE,
]
"""sdp_priority_order in ATen/Context.h."""
_ORDER, _BEGUN = "order of attention kernels", "an attention kernel was chosen"


def _is_on(variable: str) -> bool:
    return os.environ.get(variable) == "1"


def _prefers_cudnn() -> bool:
    """Follows check_prefer_cudnn_attention in transformers/cuda/sdp_utils.cpp. Before 2.10 it has to be asked for."""
    if capability()[0] not in (9, 10):
        return False
    if TORCH < (2, 10):
        return _is_on("TORCH_CUDNN_SDPA_PREFERRED")
    return cudnn_version() > (9, 15, 0) and not _is_on("TORCH_CUDNN_SDPA_DEPRIORITIZED")


def kernel_order() -> list[SDPBackend]:
    """Follows priority_order in transformers/cuda/sdp_utils.cpp, whose first call overwrites what the job has set."""
    kept = current().kept
    if _BEGUN not in kept:
        kept[_BEGUN] = True
        if _prefers_cudnn():
            kept[_ORDER] = sorted(_USUAL, key=lambda backend: backend != SDPBackend.CUDNN_ATTENTION)
    return kept.get(_ORDER, _USUAL)


def _get(original: Any) -> list[int]:
    return [int(backend) for backend in slot.tracing.kept.get(_ORDER, _USUAL)] if slot.tracing else original()


def _set(original: Any, order: list[int]) -> None:
    if slot.tracing:
        slot.tracing.kept[_ORDER] = [SDPBackend(backend) for backend in order]
    else:
        original(order)


def install() -> None:
    """The order is kept with the trace, since traces for several cards may share a process."""
    if hasattr(torch._C, "_get_sdp_priority_order"):
        wrap(torch._C, "_get_sdp_priority_order", _get)
        wrap(torch._C, "_set_sdp_priority_order", _set)
