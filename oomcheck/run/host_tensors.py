"""Keeps a script's data real, and its weights not. Only a module's constructor gets CPU tensors with no memory."""

import sys
from types import FrameType

from torch import nn

from oomcheck.integrations.deepspeed import real as real_deepspeed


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
