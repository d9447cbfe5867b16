"""Finds a whole number that passes a costly test while the next one up does not."""

from collections.abc import Callable

_AIMS = 12
_FIRST_STRIDE = 0.01


def find_boundary(
    passes: Callable[[int], bool],
    estimate: Callable[[int], float],
    room: float,
    start: int,
    highest: int,
    *,
    cheap_from: int = 1,
) -> int:
    """A number up to `highest` that passes while the next does not, or 0. It is at least `start` only if that passes.

    `estimate` is a cheap figure that rises with the number, and the test tends to pass while it is within `room`.
    It only aims the search, and is not asked about numbers below `cheap_from`.
    """
    good, bad = (start, highest + 1) if passes(start) else (0, start)
    if bad - good <= 1:
        return good
    guess = min(max(_aim(estimate, room, start, max(good, cheap_from), bad - 1), good + 1), bad - 1)
    rising = passes(guess)
    good, bad = (guess, bad) if rising else (good, guess)
    stride = 1 if rising else max(round(guess * _FIRST_STRIDE), 1)
    galloping = True
    while bad - good > 1:
        guess = good + stride if rising else bad - stride
        if not (galloping and good < guess < bad):
            galloping, guess = False, (good + bad) // 2
        passed = passes(guess)
        good, bad = (guess, bad) if passed else (good, guess)
        galloping, stride = galloping and passed == rising, stride * 3
    return good


def _aim(estimate: Callable[[int], float], room: float, start: int, lowest: int, highest: int) -> int:
    """About the last number whose estimate is within `room`, by secants that keep inside what is known."""
    x, y = start, estimate(start)
    target = x * room / y if y > 0 else highest
    below, above = lowest - 1, highest + 1
    for _ in range(_AIMS):
        if above - below <= 1:
            break
        at = int(min(max(target, below + 1), above - 1))
        value = estimate(at)
        below, above = (at, above) if value <= room else (below, at)
        slope = (value - y) / (at - x) if at != x else 0
        if 0 < slope < float("inf"):
            target = at + (room - value) / slope
            if abs(target - at) < 1:
                return int(min(max(target, below), above - 1))
        else:
            target = min(at * 4, (at + above) // 2) if value <= room else (below + at) // 2
        x, y = at, value
    return below
