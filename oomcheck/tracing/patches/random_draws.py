"""Random numbers that decide branches, as layer drop's do. Each is tried near 1 and near 0, and the rest are seeded."""

import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import current, slot
from oomcheck.meta.values import reading
from oomcheck.patching import patch

_HIGH, _LOW = 0.999, 0.0001
_DRAWS_MASKS = "_compute_mask_indices"


def _decided(draw: Callable[..., Any], bounds: int) -> Callable[..., Any]:
    def number(*args: Any, **kwargs: Any) -> Any:
        tracing = slot.tracing
        if tracing is None or not tracing.started or tracing.fetching or kwargs or len(args) not in (0, bounds):
            return draw(*args, **kwargs)
        if tracing.in_script_loop:  # it may be making data, so the draw is real
            tracing.guesses += 1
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
        patch(module, name, _decided(getattr(module, name), bounds))


def _any_mask(shape: Sequence[Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    current().assume("SpecAugment's masks are random, so every frame is taken to be masked.")
    return reading.on_cpu(shape, torch.bool)


def leave_masks_open(model: torch.nn.Module) -> None:
    """Each speech model of transformers has a copy of one function that draws masks in NumPy, at concrete sizes."""
    for name in {type(module).__module__ for module in model.modules()}:
        if name.startswith("transformers.") and hasattr(sys.modules[name], _DRAWS_MASKS):
            patch(sys.modules[name], _DRAWS_MASKS, _any_mask)


def seed() -> None:
    """Every step then draws the same numbers, and so does every run."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
