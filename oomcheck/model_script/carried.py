"""What models and optimizers carry between steps in plain attributes: numbers that count, and bounded queues."""

import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from torch import nn
from torch.optim import Optimizer

from oomcheck.locations import is_users

Place = tuple[int, Any]
"""The number of a namespace, and a name in it."""


def _is_own(value: object) -> bool:
    """Whether its class comes from the user's files."""
    return is_users(getattr(sys.modules.get(type(value).__module__), "__file__", None) or "<")


def _namespaces(models: Iterable[nn.Module], optimizers: Iterable[Any]) -> Iterator[dict[Any, Any]]:
    owners = [module for model in models for module in model.modules()]
    owners += optimizers
    for owner in owners:
        if type(owner).__module__.partition(".")[0] not in ("torch", "oomcheck"):
            yield vars(owner)
            if isinstance(owner, Optimizer):
                yield from (each for each in (*owner.param_groups, *owner.state.values()) if isinstance(each, dict))
        if _is_own(owner):
            yield from (vars(each) for each in vars(owner).values() if _is_own(each) and hasattr(each, "__dict__"))
    yield from (vars(sys.modules[name]) for name in {type(owner).__module__ for owner in owners if _is_own(owner)})


class Carried:
    def __init__(self, models: Iterable[nn.Module], optimizers: Iterable[Any]) -> None:
        self._owners = list(models), list(optimizers)
        self._spaces: list[dict[Any, Any]] = []
        self._seen: list[dict[Place, float]] = []

    def look(self) -> None:
        """After an update. An optimizer has its state only after the first."""
        self._spaces = self._spaces or list({id(space): space for space in _namespaces(*self._owners)}.values())
        numbers = {
            (index, name): value if type(value) is not deque else len(value)
            for index, space in enumerate(self._spaces)
            for name, value in space.items()
            if type(value) in (int, float) or (type(value) is deque and value.maxlen)
        }
        self._seen = [*self._seen[-2:], numbers]

    def _rates(self) -> dict[Place, float]:
        rates = {}
        for place, last in self._seen[-1].items() if len(self._seen) > 1 else ():
            if last != self._seen[-2].get(place, last) and all(place in each for each in self._seen):
                changes = [later[place] - earlier[place] for earlier, later in pairwise(self._seen)]
                if all(math.isclose(change, changes[0]) for change in changes):
                    rates[place] = changes[0]
        return rates

    @property
    def counters(self) -> dict[Place, float]:
        """The numbers that have moved alike in the last updates, with their rates."""
        return {
            (at, name): rate for (at, name), rate in self._rates().items() if type(self._spaces[at][name]) is not deque
        }

    def advance(self, counters: dict[Place, float], updates: int) -> None:
        for (at, name), rate in counters.items():
            self._spaces[at][name] += rate * updates
        self._seen = []

    @property
    def filling(self) -> list[tuple[int, deque[Any]]]:
        """The bounded queues that are not full yet, each with the updates until it is."""
        found = ((self._spaces[at][name], rate) for (at, name), rate in self._rates().items() if rate > 0)
        queues = ((queue, rate) for queue, rate in found if type(queue) is deque and len(queue) < (queue.maxlen or 0))
        return [(math.ceil(((queue.maxlen or 0) - len(queue)) / rate), queue) for queue, rate in queues]


def fill(queue: deque[Any]) -> None:
    """Repeats the newest item, which takes no memory, so that the next ones push out the oldest."""
    queue.extend([queue[-1]] * ((queue.maxlen or 0) - len(queue)))
