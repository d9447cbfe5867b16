"""What NumPy gets for a tensor whose values cannot be known."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from oomcheck.meta.state import current
from oomcheck.meta.values.choices import pick
from oomcheck.meta.values.numbers import UnknownFloat
from oomcheck.meta.values.recipes import really

_LARGEST_FILLED, _LARGEST_VARIED = 1 << 24, 1 << 22
_FILLS = (1.0, 0.0, 1e4)
"""NumPy's floats cannot tell when they are compared, so they are tried at the usual, a low and a high value."""
_SPREAD = 0.01
"""Floats are lower by up to this share, since a covariance of equal rows has no inverse, and no chance is over 1."""


@dataclass
class Noise:
    """The tracer's own random generator, which leaves the script's random numbers as they are."""

    generator: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))


def made_up_array(shape: list[int], dtype: torch.dtype, guess: float, classes: int) -> Tensor:
    """A real tensor of made-up values. `guess` is what one entry would be read as, and `classes` is as in `Storage`."""
    count = math.prod(shape)
    fill = pick(_FILLS) if type(guess) is UnknownFloat else int(guess)
    with really():
        if count > _LARGEST_FILLED:  # pages of zeros take no memory until they are written to
            return torch.from_numpy(np.zeros(count * dtype.itemsize, np.uint8)).view(dtype).view(shape)
        if classes and dtype == torch.int64:  # a ranking names no place twice
            return ((torch.arange(count) + fill) % classes).view(shape)
        if shape[-1:] == [classes] and count and dtype.is_floating_point:
            return _chances(shape, dtype, is_even=not fill)
        values = torch.full(shape, int(fill), dtype=dtype)
        if current().is_steered and dtype.is_floating_point and 1 < count <= _LARGEST_VARIED:
            values *= 1 - _SPREAD * torch.from_numpy(current().part(Noise).generator.random(shape, np.float32))
        return values


def _chances(shape: list[int], dtype: torch.dtype, *, is_even: bool) -> Tensor:
    """Rows that add up to 1, as NumPy and scikit-learn demand. Unless even, all is on the class that `argmax` gives."""
    chances = torch.full(shape, (1 if is_even else 0) / shape[-1], dtype=dtype)
    return chances if is_even else chances.index_fill_(-1, torch.tensor(min(1, shape[-1] - 1)), 1)
