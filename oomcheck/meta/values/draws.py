"""The values of small random tensors, as a function of where in its range the draw comes out."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from oomcheck.meta.symbolic.sizes import hint, node_of
from oomcheck.meta.values.recipes import Origin, Scenario, define, symbols_in

HIGH, LOW = 1 - 2**-20, 2**-20
"""The ends of a uniform draw, as a run of a million steps meets them. It never comes out at 0 or 1, so `random() < 0`
and `random() < 1` hold no surprise."""
LARGEST_DRAW = 256
"""More numbers than this are noise, as a dropout mask is, and have no values."""
DEVIATIONS = 4


def _between(low: float, high: float, draw: float) -> Tensor:
    return torch.tensor(low + (high - low) * min(max(draw, LOW), HIGH), dtype=torch.float64)


def _among(low: int, high: int, draw: float) -> Tensor:
    return torch.tensor(min(low + int(draw * (high - low)), high - 1))


def _normal(mean: float, deviation: float, draw: float) -> Tensor:
    return _between(mean - DEVIATIONS * deviation, mean + DEVIATIONS * deviation, draw)


_VALUES: dict[str, Callable[[Mapping[str, Any], float], Tensor]] = {
    **dict.fromkeys(
        ("rand", "rand_like", "uniform_"), lambda given, draw: _between(given.get("from", 0), given.get("to", 1), draw)
    ),
    **dict.fromkeys(("randint", "randint_like"), lambda given, draw: _among(given.get("low", 0), given["high"], draw)),
    **dict.fromkeys(
        ("randn", "randn_like", "normal_"), lambda given, draw: _normal(given.get("mean", 0), given.get("std", 1), draw)
    ),
    **dict.fromkeys(("bernoulli", "bernoulli_"), lambda given, draw: _among(0, 2, draw)),
    "randperm": lambda given, draw: (torch.arange(given["n"]) + _among(0, given["n"], draw)) % given["n"],
    "multinomial": lambda given, draw: (
        (torch.arange(given["num_samples"]) + _among(0, given["self"], draw)) % given["self"]
    ),
}
NAMES = frozenset(_VALUES)


def _named(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers among the arguments. A tensor of weights stands for the number of its choices."""
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | dict(kwargs)
    numbers = {name: value for name, value in given.items() if isinstance(value, int | float | torch.SymInt)}
    weights = given.get("self")
    return numbers | ({"self": weights.shape[-1]} if weights is not None and weights.dim() else {})


def is_small(args: Any) -> bool:
    """Whether a random operator makes few numbers, from few choices."""
    sizes = next((value for value in args if isinstance(value, list | tuple)), None)
    if sizes is None:
        sizes = args[0].shape if isinstance(args[0], Tensor) else args[:1]
    return all(type(size) is int for size in sizes) and torch.Size(sizes).numel() <= LARGEST_DRAW


def values_at(name: str, operator: Any, args: Any, kwargs: Mapping[str, Any], draw: float) -> Tensor:
    """The values of a random operator whose draw comes out at this share of its range."""
    return _VALUES[name]({key: hint(value) for key, value in _named(operator, args, kwargs).items()}, draw)


def give_values(result: Tensor, name: str, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    """Gives a random operator's result a recipe that follows the scenario's draw."""
    given = _named(operator, args, kwargs)

    def compute(scenario: Scenario) -> Tensor:
        shape = dict(scenario.shape)
        plain = {
            key: node_of(each).evaluate(shape) if type(each) is torch.SymInt else each for key, each in given.items()
        }
        return _VALUES[name](plain, scenario.draw)

    define(result, compute, symbols_in(list(given.values())), Origin.RANDOM)
