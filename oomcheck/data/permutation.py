"""`torch.randperm` on the CPU, without importing torch."""

import numpy as np


class TorchGenerator:
    """Draws what `torch.Generator().manual_seed(seed)` draws: both are a Mersenne Twister seeded with 32 bits."""

    def __init__(self, seed: int) -> None:
        self._twister = np.random.RandomState(seed % 2**32)

    def randperm(self, count: int) -> np.ndarray:
        places = np.arange(count)
        targets = places.copy()
        if count > 1:
            targets[:-1] += self._twister.randint(0, 2**32, count - 1, np.uint32) % (count - places[:-1])
        return _after_swaps(targets)


def _after_swaps(targets: np.ndarray) -> np.ndarray:
    """What `range(n)` becomes when each place i in turn is swapped with `targets[i] >= i`, without a Python loop.

    Step i leaves at i what its target holds by then. That is the target's own number, unless an earlier step k had
    the same target and left there what place k held; and what k held is found in the same way.
    """
    count = len(targets)
    places = np.arange(count)
    sorted_targets, steps = np.divmod(np.sort(targets * count + places), max(count, 1))
    repeats = sorted_targets[1:] == sorted_targets[:-1]
    earlier = np.full(count, -1)
    earlier[steps[1:][repeats]] = steps[:-1][repeats]

    held = places.copy()
    last = np.append(~repeats, True)[:count]
    held[sorted_targets[last]] = steps[last]
    while not np.array_equal(further := held[held], held):
        held = further
    return np.where(earlier < 0, targets, held[earlier])
