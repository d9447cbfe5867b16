"""Keeps the learning rates true over a jump, since the script may test them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def keeping_rates(owners: Iterable[Any]) -> Iterator[None]:
    """Around a change to the variables of these objects, among which may be PyTorch's schedulers.

    Most of those work each rate out from the last, so a drop in a skipped step would be lost. Each has a closed form
    too, which gives the factor for the steps that are skipped. Chained schedulers multiply their factors.
    """
    schedulers = {id(each): each for each in owners if hasattr(type(each), "_get_closed_form_lr")}.values()
    before = [scheduler._get_closed_form_lr() for scheduler in schedulers]
    rates = [(group, group["lr"]) for scheduler in schedulers for group in scheduler.optimizer.param_groups]
    yield
    for group, rate in rates:
        group["lr"] = rate
    for scheduler, earlier in zip(schedulers, before, strict=True):
        groups = scheduler.optimizer.param_groups
        for group, old, new in zip(groups, earlier, scheduler._get_closed_form_lr(), strict=False):
            if type(group["lr"]) is float:
                group["lr"] = group["lr"] * (new / old) if old else new
        scheduler._last_lr = [group["lr"] for group in groups]
