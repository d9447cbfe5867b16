"""Runs an installed DeepSpeed. Its compiled optimizers do nothing, and its checks of values pass."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

from oomcheck.guesses import MEASURE_IT, doubt
from oomcheck.meta.state import current
from oomcheck.patching import patch, require, when_imported, wrap
from oomcheck.tracing.annotator import annotator

_IN_PLACE = ("CPUAdamBuilder", "FusedAdamBuilder", "CPULionBuilder", "FusedLionBuilder", "CPUAdagradBuilder")
"""The extensions whose kernels allocate nothing."""
_RUNTIME = "deepspeed.runtime"
_OVERFLOW_CHECKS = {
    "zero.stage_1_and_2": "DeepSpeedZeroOptimizer.has_overflow",
    "zero.stage3": "DeepSpeedZeroOptimizer_Stage3.has_overflow",
    "utils": "CheckOverflow.has_overflow",
}
_OTHER_CHECKS = ("is_invalid_grad_norm", "assert_ints_same_as_other_ranks", "assert_lst_len_same_as_other_ranks")


class _NoKernels:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def _no_overflow(check: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    """Reports that no gradient overflowed. The check still runs, since it makes a mask of every gradient."""
    check(*args, **kwargs)
    return False


def _available_memory(accelerator: Any, device_index: Any = None) -> int:
    """The bytes that the traced job leaves free on its card.

    ZeRO 1 and 2 flatten the weights on the card if there is room for a second copy, and else on the CPU.
    """
    tracing = current()
    held = tracing.recorder.held[tracing.cards.current]
    return tracing.read_card("capacity_bytes") - tracing.gpu.overhead_bytes - held


def _step(step: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the engine's step, and raises a doubt if DeepSpeed skipped the update."""
    result = step(engine, *args, **kwargs)
    if not engine.was_step_applied():
        annotator().guess(
            doubt(
                "DeepSpeed skipped an update over values that tracing cannot know, and its memory with it.", MEASURE_IT
            )
        )
    return result


def _stand_in(package: Any) -> None:
    builders = import_module("deepspeed.ops.op_builder")
    for name in _IN_PLACE:
        patch(builders, f"{name}.load", lambda *args, **kwargs: _NoKernels())
    for module, name in _OVERFLOW_CHECKS.items():
        wrap(import_module(f"{_RUNTIME}.{module}"), name, _no_overflow)
    for module_name, loaded in list(sys.modules.items()):
        for name in _OTHER_CHECKS if module_name.startswith(_RUNTIME) else ():
            if name in vars(loaded):
                patch(loaded, name, lambda *args: False)
    patch(type(require(package, "get_accelerator")()), "available_memory", _available_memory)
    wrap(package, "DeepSpeedEngine._take_model_step", _step)


def is_running() -> bool:
    """Whether DeepSpeed's runtime made this call. What it offloads is never read, and so needs no host memory."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith((f"{_RUNTIME}.zero", "deepspeed.ops")):
            return True
        frame = frame.f_back
    return False


def _choose_cuda(module: Any) -> None:
    os.environ.setdefault("DS_ACCELERATOR", "cuda")


def install() -> None:
    when_imported("deepspeed.accelerator.real_accelerator", _choose_cuda)
    when_imported("deepspeed", _stand_in)
