"""What the dispatch mode keeps for one pass, and shares with the code that runs the loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Dispatch:
    operators: float = 0
    """How many have been traced. With other work counted in the same unit, it is the measure of a pass's cost."""
    recipes: dict[Any, Any] = field(default_factory=dict)
    """The recipes of operators' results, by the operator and its arguments."""
    fakes_large_tensors: Callable[[], bool] = lambda: True
    """Whether a large CPU tensor that is made now can go without memory."""
