"""Finds where a test of `tracing/formulas.py` turns, by making it for each of the steps to come."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from oomcheck.run.jumps.formula_inputs import OPAQUE
from oomcheck.run.jumps.rates import STILL, Motion
from oomcheck.tracing.formulas import UnevenTest


def cycles_to_turn(
    formula: UnevenTest, inputs: list[Any], motions: list[Motion], most: int, *, is_sample: bool
) -> float:
    """The cycles until a test turns, or infinity if it does not within `most`.

    With `is_sample`, an inner loop makes the test for the values between.
    """
    if any(each is OPAQUE for each in inputs) or all(motions[place] == STILL for place in formula.uneven):
        return math.inf
    strides = [abs(motion.step) for value, motion in zip(inputs, motions, strict=True) if type(value) is int]
    times = max(1, int(max(strides, default=1))) if is_sample else 1
    columns = (_values(value, motion, times) for value, motion in zip(inputs, motions, strict=True))
    outcomes = map(bool, itertools.islice(map(formula.function, *columns), (most + 1) * times))
    turned_at = -math.inf
    try:
        with np.errstate(all="ignore"):
            for at, (before, outcome) in enumerate(itertools.pairwise(outcomes), 1):
                if before == outcome:
                    continue
                cycle = at // times if is_sample else at
                if cycle:  # one that has just turned and does so again has been seen, as a short period has
                    return math.inf if cycle == turned_at + 1 else cycle
                turned_at = cycle
    except Exception:  # it calls what it was not given, or raises as the script itself will
        return math.inf
    return math.inf


def _values(value: Any, motion: Motion, times: int) -> Iterator[Any]:
    """The values of an input in the cycles to come, so many in each cycle."""
    if motion == STILL:
        return itertools.repeat(value)
    if type(value) is int and motion.step % times == 0:
        return itertools.count(value, int(motion.step) // times)
    values = (motion.after(value, at / times) for at in itertools.count())
    return map(math.floor, values) if type(value) is int else values
