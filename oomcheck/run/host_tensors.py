"""Keeps a script's data real, and its weights not. Only a module's constructor gets CPU tensors with no memory."""

import os
import sys
from types import FrameType

from torch import nn

from oomcheck.integrations.deepspeed import real as real_deepspeed
from oomcheck.meta.state import Tracing


def needs_no_values() -> bool:
    return is_building_a_module() or real_deepspeed.is_running()


def is_building_a_module() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("__init__", "reset_parameters", "_init_weights") and isinstance(
            frame.f_locals.get("self"), nn.Module
        ):
            return True
        frame = frame.f_back
    return False


def of_machine(tracing: Tracing) -> int:
    """The least bytes of host memory that one machine's ranks take, who all reach their most at about the same time."""
    host, others = tracing.host, tracing.ranks.siblings.count
    loads_alone = os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("1", "true")
    in_training = host.held + host.queued
    return max(host.most + others * (host.held if loads_alone else host.most), (1 + others) * in_training)
