"""The batches of one epoch, for each sampler and on every rank."""

from collections.abc import Callable

import numpy as np

from oomcheck.config.settings import DataSettings
from oomcheck.data import dynamic
from oomcheck.data.limits import MAX_RUN_SAMPLES
from oomcheck.data.own_sampler import own_batches
from oomcheck.data.permutation import TorchGenerator
from oomcheck.data.samples import Groups, Samples

Shuffle = Callable[[int], np.ndarray]
"""Gives a permutation of so many items."""


def epoch_batches(
    samples: Samples,
    data: DataSettings,
    size: int,
    world_size: int,
    epoch: int,
    *,
    accumulation: int = 1,
    shuffle: Shuffle | None = None,
) -> Groups:
    """One epoch's batches: step by step, and within a step rank by rank.

    Epochs count from 0. `shuffle` replaces the seeded order.
    """
    shuffle = shuffle or _seeded(samples, data.seed + epoch)
    if data.sampler == "sequential":
        return _strided(np.arange(len(samples)), size, world_size, data.drop_last)
    if data.sampler == "sorted":
        return _strided(samples.ascending, size, world_size, data.drop_last)
    if data.sampler == "shuffled":
        return _strided(shuffle(len(samples)), size, world_size, data.drop_last)
    if data.sampler == "group_by_length":
        order = length_grouped(samples.sort_key, shuffle(len(samples)), size * accumulation, data.group_size)
        return _consecutive(order, size, world_size, data.drop_last)
    if data.sampler == "sortagrad":
        groups = _consecutive(samples.ascending, size, 1, data.drop_last)
        groups = groups.pick(shuffle(len(groups.sizes))) if epoch else groups
    elif data.sampler == "dynamic":
        groups = dynamic.bucketed(samples, data, shuffle(len(samples)))
    elif data.sampler == "dynamic_sorted":
        groups = dynamic.packed_in_order(samples, data)
        groups = groups.pick(shuffle(len(groups.sizes)))
    else:
        groups = own_batches(samples, data, size, epoch)
    return _dealt(groups, world_size)


def length_grouped(lengths: np.ndarray, order: np.ndarray, size: int, group_size: int | None) -> np.ndarray:
    """The Hugging Face Trainer's order: runs of many batches, each sorted longest first, and the longest of all
    swapped to the front."""
    run = size * (group_size or max(min(len(order) // (size * 4), 50), 1))
    keys = np.arange(len(order)) // run * (int(lengths.max()) + 1) - lengths[order]
    order = order[np.argsort(keys, kind="stable")]
    longest = int(lengths[order[::run]].argmax()) * run
    order[[0, longest]] = order[[longest, 0]]
    return order


def _seeded(samples: Samples, seed: int) -> Shuffle:
    """A shuffle that gives torch's order for `seed`, and remembers the orders of the whole data set."""

    def shuffle(count: int) -> np.ndarray:
        if count != len(samples):
            return TorchGenerator(seed).randperm(count)
        known = samples.memo.setdefault("orders", {})
        if seed in known:
            return np.asarray(known[seed])
        order = TorchGenerator(seed).randperm(count).astype(np.int32)
        if len(known) * count < MAX_RUN_SAMPLES:
            known[seed] = order
        return order

    return shuffle


def _strided(order: np.ndarray, size: int, world_size: int, drop_last: bool) -> Groups:
    """Batches as `DistributedSampler` shares them out: rank r takes every `world_size`-th sample.

    The first few samples fill up the last round.
    """
    rounds = np.resize(order, (-(-len(order) // world_size), world_size))
    steps, rest = divmod(len(rounds), size)
    full = rounds[: steps * size].reshape(steps, size, world_size).transpose(0, 2, 1).ravel()
    parts = [Groups.of_size(full, size)]
    if rest and not drop_last:
        parts.append(Groups.of_size(rounds[steps * size :].T.ravel(), rest))
    return Groups.join(parts)


def _consecutive(order: np.ndarray, size: int, world_size: int, drop_last: bool) -> Groups:
    """Batches as Accelerate shares them out: ranks take batches in turn.

    With several ranks, the first samples fill up the last step.
    """
    step = size * world_size
    if drop_last:
        order = order[: len(order) // step * step]
    elif world_size > 1:
        order = np.resize(order, -(-len(order) // step) * step)
    return Groups.of_size(order, size)


def _dealt(groups: Groups, world_size: int) -> Groups:
    """The batches, with the first ones repeated to fill up the last step, since ranks take batches in turn."""
    count = len(groups.sizes)
    return groups.pick(np.arange(-(-count // world_size) * world_size) % count) if count % world_size else groups
