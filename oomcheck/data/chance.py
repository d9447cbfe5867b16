"""The chance that a run in random order meets a batch that is too large."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oomcheck.config.settings import DataSettings
from oomcheck.data.samplers import epoch_batches
from oomcheck.data.samples import Columns, Samples

_MOST_SAMPLES, _MOST_BATCHES = 8_000_000, 300_000
_FEWEST_TRIALS, _MOST_TRIALS = 4, 2000


class Chance(NamedTuple):
    estimate: float
    """0 only says that no trial failed; `at_most` says how much that is worth."""
    at_most: float
    """The upper end of a 95% interval."""
    trials: int
    """The epochs that were drawn."""


def chance_of_failure(
    samples: Samples,
    data: DataSettings,
    batch_size: int,
    fails: Callable[[Columns], np.ndarray],
    world_size: int = 1,
    max_steps: int | None = None,
    accumulation: int = 1,
) -> Chance:
    """The chance of at least one failing batch on any rank in `data.epochs`, from epochs in other, seeded orders.

    `fails` is called once, with up to about 300,000 shapes (or four epochs' worth), and says of each whether it fails.
    """
    shuffle = np.random.default_rng(data.seed).permutation
    trials: list[Columns] = []
    rows = 0
    while len(trials) < _FEWEST_TRIALS or (
        len(trials) < _MOST_TRIALS and rows < _MOST_BATCHES and len(trials) * len(samples) < _MOST_SAMPLES
    ):
        groups = epoch_batches(
            samples, data, batch_size, world_size, len(trials), shuffle=shuffle, accumulation=accumulation
        )
        trials.append(samples.shapes(groups))
        rows += len(trials[-1]["batch"])
    failing = np.asarray(fails({name: np.concatenate([trial[name] for trial in trials]) for name in trials[0]}), bool)
    by_epoch = np.split(failing, np.cumsum([len(trial["batch"]) for trial in trials])[:-1])

    steps = max(rows // len(trials) // world_size, 1)
    epochs, rest = divmod(max_steps, steps) if max_steps and max_steps < steps * data.epochs else (data.epochs, 0)
    whole = float(np.mean([epoch.any() for epoch in by_epoch]))
    part = float(np.mean([epoch[: rest * world_size].any() for epoch in by_epoch]))
    estimate = 1 - (1 - whole) ** epochs * (1 - part)
    at_most = 1 - (1 - _upper(whole, len(trials))) ** epochs * (1 - (_upper(part, len(trials)) if rest else 0))
    return Chance(estimate, max(at_most, estimate), len(trials))


def _upper(share: float, trials: int) -> float:
    """Wilson's upper bound on a share."""
    slack = 1.96**2 / trials
    return min((share + slack / 2 + (slack * share * (1 - share) + slack**2 / 4) ** 0.5) / (1 + slack), 1.0)
