"""What is known of one epoch of a loader."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from oomcheck.run.batches.contents import Description
from oomcheck.run.batches.reading import Telling

MOST_BATCHES = 1_000_000


@dataclass
class Findings:
    length: float
    """The batches of an epoch. Infinite if the loader does not say, and did not end."""
    order: list[Any] | None
    """The indices of each batch, for a dataset that has them."""
    descriptions: dict[int, Description] = field(default_factory=dict)
    """By place in the epoch."""
    kept: dict[int, Any] = field(default_factory=dict)
    """The batches themselves while there is room, and then with ones in place of their large floats."""
    worst: list[tuple[Description, Any]] = field(default_factory=list)
    """The heaviest batches that another order could make."""
    shuffled: bool = False
    repeats: bool = False
    """Whether the order goes through the dataset again and again, so that only its start is listed."""
    complete: bool = False
    stands_for: np.ndarray | None = None
    """Where the headers have told the sizes: for each place, the one that was loaded and is most like it."""
    unreadable: set[int] = field(default_factory=set)
    """The places of the batches that raise."""
    reached: str = ""
    """How much of it was read, in words."""
    indices: Sequence[Any] = ()
    sizes: np.ndarray | None = None
    """For each of the `indices`, what `contents.sample_sizes` gives."""
    loaded_as: dict[int, Any] = field(default_factory=dict)
    """For each place that was read, the indices that it was read with."""
    telling: Telling | None = None

    @functools.cached_property
    def largest_batch(self) -> int:
        """The most samples that the order puts into one."""
        return max(map(size_of, self.order or ()), default=1)

    @property
    def is_listed(self) -> bool:
        """Whether the order stands for all of the epoch."""
        return self.repeats or len(self.order or ()) == self.length

    @property
    def heaviest(self) -> Any:
        """The indices of the heaviest batch that was read: by its elements, and then by what those hold."""
        weights = {place: (each.elements, each.parts.contents[:1]) for place, each in self.descriptions.items()}
        return self.loaded_as[max(weights, key=weights.__getitem__)]


def size_of(indices: Any) -> int:
    """The samples in one item of an order."""
    return len(indices) if isinstance(indices, list | tuple) else 1


def are_even(batches: Sequence[Any]) -> bool:
    """Whether all but the last hold as many samples."""
    return len(set(map(len, batches[:-1]))) <= 1


def hashable(indices: Any) -> list[Any]:
    """A batch's indices, each in a form that can be a key."""
    return (
        indices.tolist()
        if isinstance(indices, torch.Tensor | np.ndarray)
        else [tuple(each) if isinstance(each, list) else each for each in indices]
    )
