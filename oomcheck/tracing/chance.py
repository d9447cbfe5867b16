"""Random numbers that decide branches, as layer drop's do. Each is tried near 1 and near 0, and the rest are seeded."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from oomcheck.tracing.context import slot
from oomcheck.tracing.sites import current_line

_HIGH, _LOW = 0.999, 0.0001


def _decided(draw: Callable[..., Any], bounds: int) -> Callable[..., Any]:
    def number(*args: Any, **kwargs: Any) -> Any:
        tracing = slot.tracing
        if tracing is None or tracing.recorder.phase in ("setup", "inputs") or kwargs or len(args) not in (0, bounds):
            return draw(*args, **kwargs)
        low, high = args or (0.0, 1.0)
        return low + (high - low) * (_HIGH if tracing.branch(current_line(), True) else _LOW)

    return number


def install() -> None:
    for module, name, bounds in (
        (random, "random", 0),
        (random, "uniform", 2),
        (np.random, "random", 0),
        (np.random, "rand", 0),
        (np.random, "uniform", 2),
    ):
        setattr(module, name, _decided(getattr(module, name), bounds))


def seed() -> None:
    """Every step then draws the same numbers, and so does every run."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
