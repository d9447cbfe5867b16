"""Every batch of a run, as arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from oomcheck.config.settings import DataSettings
from oomcheck.data.limits import MAX_RUN_BATCHES, MAX_RUN_SAMPLES
from oomcheck.data.samplers import epoch_batches
from oomcheck.data.samples import Columns, Groups, Samples
from oomcheck.errors import InputError

_OWN_ORDER = "Only the batches that your sampler gave here were checked. With another seed it may give heavier ones."


@dataclass(frozen=True, eq=False)
class Batches:
    """A row for each batch of every rank: epoch by epoch, step by step, and within a step rank by rank.

    Every rank has the same number of steps, so those of rank r are the rows `r::world_size`. `len()` counts rows.
    """

    shapes: Columns
    epoch: np.ndarray
    """From 1."""
    step: np.ndarray
    """From 1 within each epoch."""
    world_size: int
    run_steps: int
    """The steps of one rank in the whole run. More than the rows hold when `assumptions` says that epochs were
    left out."""
    assumptions: tuple[str, ...]
    samples: Samples = field(repr=False)
    groups_of: Callable[[int], Groups] = field(repr=False)
    """The members of the batches of an epoch, counted from 0."""

    def __len__(self) -> int:
        return len(self.epoch)

    @property
    def rank(self) -> np.ndarray:
        return np.arange(len(self)) % self.world_size

    def members(self, row: int) -> np.ndarray:
        """The indices of a batch's samples."""
        within = (int(self.step[row]) - 1) * self.world_size + row % self.world_size
        return self.groups_of(int(self.epoch[row]) - 1).members(within)

    def sample_ids(self, row: int, most: int = 5) -> list[str]:
        """The ids of the longest few of a batch's samples, longest first."""
        return self.samples.longest_ids(self.members(row), most)


def make_batches(
    samples: Samples,
    data: DataSettings,
    batch_size: int,
    world_size: int = 1,
    max_steps: int | None = None,
    *,
    accumulation: int = 1,
) -> Batches:
    """The run that `data` describes, cut after `max_steps` steps. `group_by_length` sorts over more
    samples with gradient `accumulation`, as the Trainer does.

    Raises InputError if the user's sampler fails, or if there is no batch at all, as with `drop_last` and a batch
    size above `len(samples) // world_size`.
    """
    own: dict[int, Groups] = {}

    def groups_of(epoch: int) -> Groups:
        if epoch in own:
            return own[epoch]
        groups = epoch_batches(samples, data, batch_size, world_size, epoch, accumulation=accumulation)
        # The user's function need not give the same batches twice.
        return own.setdefault(epoch, groups) if ":" in data.sampler else groups

    epochs: list[Columns] = []
    rows, wanted = 0, max_steps * world_size if max_steps else np.inf
    while len(epochs) < data.epochs and rows < wanted:
        if rows >= MAX_RUN_BATCHES or len(epochs) * len(samples) >= MAX_RUN_SAMPLES:
            break
        repeats = epochs and data.sampler in ("sequential", "sorted")
        epochs.append(epochs[0] if repeats else samples.shapes(_some(groups_of(len(epochs)), data)))
        rows += len(epochs[-1]["batch"])

    whole_run = int(min(rows // world_size * data.epochs // len(epochs) * world_size, wanted))
    rows = min(rows, whole_run)
    counts = [len(shapes["batch"]) for shapes in epochs]
    assumptions = []
    if rows < whole_run:
        formed = f"its first {len(epochs):,} of {data.epochs:,} epochs"
        assumptions.append(f"The run is so long that only the batches of {formed} were formed.")
    if ":" in data.sampler and not data.exact_order:
        assumptions.append(_OWN_ORDER)
    return Batches(
        shapes={name: np.concatenate([shapes[name] for shapes in epochs])[:rows] for name in epochs[0]},
        epoch=np.repeat(np.arange(1, len(epochs) + 1), counts)[:rows],
        step=np.concatenate([np.arange(count) // world_size + 1 for count in counts])[:rows],
        world_size=world_size,
        run_steps=whole_run // world_size,
        assumptions=tuple(assumptions),
        samples=samples,
        groups_of=groups_of,
    )


def _some(groups: Groups, data: DataSettings) -> Groups:
    """Returns `groups`, and raises InputError if they hold no batch."""
    if len(groups.sizes):
        return groups
    if ":" in data.sampler:
        raise InputError("the sampler gave no batches", "Give a list of indices for each batch.", key="data.sampler")
    raise InputError("no batch is complete, so none is left", "Make the batches smaller.", key="data.drop_last")
