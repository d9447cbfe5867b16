"""How much of a run is rehearsed before any is jumped over: so many steps or operators, and never seconds."""

import math

DEFAULT_STEPS = 5000
_OPERATORS = 500_000
_LANDED_STEPS = 1000
_TRACED_WEIGHT = 5
"""An operator of a step that cannot be made hollow counts for so many, since such steps seldom get cheaper."""


class Budget:
    def __init__(self, steps: float | None) -> None:
        """With no number of `steps`, it is also spent once the steps have taken many operators."""
        self._steps = steps or DEFAULT_STEPS
        self._most = math.inf if steps else _OPERATORS
        self._spent_steps = self._cost = 0
        self._when_spent: tuple[int, int] | None = None
        """The steps and their cost at that time."""

    def charge(self, operators: int, *, is_traced: bool) -> None:
        self._spent_steps += 1
        self._cost += operators * (_TRACED_WEIGHT if is_traced else 1)
        if self._when_spent is None and (self._spent_steps >= self._steps or self._cost >= self._most):
            self._when_spent = self._spent_steps, self._cost

    @property
    def is_spent(self) -> bool:
        return self._when_spent is not None

    @property
    def is_overdrawn(self) -> bool:
        """Whether the landings too have been many or costly, so that only the needed ones are made."""
        steps, cost = self._when_spent or (self._spent_steps, self._cost)
        return self._spent_steps - steps >= _LANDED_STEPS or self._cost - cost >= _OPERATORS
