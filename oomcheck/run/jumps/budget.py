"""How much of a run is rehearsed before any is jumped over: so many steps or operators, and never seconds."""

import math
from collections.abc import Callable

DEFAULT_STEPS, BRIEF_STEPS = 5000, 256
_OPERATORS = 500_000
_LANDED_STEPS, _LANDED_OPERATORS = 1000, 150_000
_FEW_STEPS, _FEW_OPERATORS = 32, 75_000
"""What a run gets whose steps are costly, and which is far too long to be rehearsed whole in any case."""
_SETTLED = 4
"""The steps before their cost is judged, since the first are traced in any case."""
_TRACED_WEIGHT = 5
"""An operator of a step that cannot be made hollow counts for so many, since such steps seldom get cheaper."""


class Budget:
    def __init__(self, steps: float | None, usual: int = DEFAULT_STEPS, *, is_brief: bool = False) -> None:
        """With no number of `steps`, it is spent after the `usual` ones, or once they have taken many operators.

        A brief one is for a run that has been seen whole before. It is spent early, and its landings are far apart.
        """
        self._is_brief = is_brief and not steps
        self._steps = steps or (BRIEF_STEPS if is_brief else usual)
        self._most = math.inf if steps else _OPERATORS
        self._spent_steps, self._cost = 0, 0.0
        self._latest: list[float] = []
        """The costs of the last two steps."""
        self.expected_steps: Callable[[], float] = lambda: 0
        """About how many steps the whole run has."""
        self._when_spent: tuple[int, float] | None = None
        """The steps and their cost at that time."""

    def charge(self, operators: float, *, is_traced: bool) -> None:
        self._spent_steps += 1
        self._latest = [*self._latest[-1:], operators * (_TRACED_WEIGHT if is_traced else 1)]
        self._cost += self._latest[-1]
        if self._when_spent is None and (
            self._spent_steps >= self._steps or self._cost >= self._most or self._is_hopeless()
        ):
            self._when_spent = self._spent_steps, self._cost

    def _is_hopeless(self) -> bool:
        """Whether the steps are so costly that the budget counts as spent after a few."""
        if self._spent_steps < _FEW_STEPS or self._cost < _FEW_OPERATORS:
            return False
        whole = self._cost / self._spent_steps * min(self._steps, self.expected_steps() / 2)
        return self._is_brief or whole > self._most

    def cannot_last(self, steps: float) -> bool:
        """Whether much is spent, and so many more steps like the latest would spend it all."""
        is_settled = self._spent_steps >= _SETTLED and self._cost >= _FEW_OPERATORS
        return is_settled and self._cost + min(self._latest) * steps > self._most

    @property
    def is_spent(self) -> bool:
        return self._when_spent is not None

    @property
    def is_overdrawn(self) -> bool:
        """Whether the landings too have been many or costly, so that only the needed ones are made."""
        return self.are_landings_costly or bool(
            self._when_spent and self._spent_steps - self._when_spent[0] >= _LANDED_STEPS
        )

    @property
    def are_landings_costly(self) -> bool:
        return self._cost_of_landings >= _LANDED_OPERATORS or (self._is_brief and self.is_spent)

    @property
    def is_exhausted(self) -> bool:
        """Whether landings have cost twice their limit, so that the run goes straight to the next turn or end."""
        return self._cost_of_landings >= 2 * _LANDED_OPERATORS

    @property
    def _cost_of_landings(self) -> float:
        return self._cost - self._when_spent[1] if self._when_spent else 0
