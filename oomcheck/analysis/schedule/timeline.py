"""All the steps of one rank in order, which is what the planner chooses from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from oomcheck.analysis.replay.sequence import RunStep


@dataclass(frozen=True, eq=False)
class Timeline:
    """The steps of one rank, as arrays.

    Each array has an entry for each step, so that a million steps cost no objects. The set-up comes first.
    """

    rank: int
    kinds: np.ndarray
    """A number that steps which do the same work share."""
    shapes: np.ndarray
    """A number that steps of one kind share if their shapes are the same."""
    states: np.ndarray
    """A number that steps share if the same tensors are alive at their start, whatever their sizes."""
    trains: np.ndarray
    events: np.ndarray
    """How many allocations and frees each step has."""
    peaks: np.ndarray
    """Each step's allocated peak, estimated without the allocator."""
    own: int
    """How many steps are the run's own. Any after those stand for other orders of the data."""
    lead: int
    """How many steps before a chosen one must be replayed, so that it finds what they leave."""
    steps_at: Callable[[Sequence[int]], list[RunStep]]
    """Makes the steps with these indices, to be replayed in a row."""
