"""Draws from `random` and NumPy, which may decide a branch or a size. Each takes one of a few outcomes in each pass.

Those are all that it has, if they are few, and otherwise its two ends. Other draws are seeded.
"""

import functools
import random
import sys
from collections.abc import Callable, Sequence, Sized
from numbers import Real
from types import MethodType
from typing import Any, cast

import numpy as np
import torch

from oomcheck.guesses import stated
from oomcheck.meta.call_sites import asked_by_user, is_foreign
from oomcheck.meta.state import current, slot
from oomcheck.meta.storage import storage_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values import reading
from oomcheck.meta.values.arrays import Noise
from oomcheck.meta.values.choices import MOST_OUTCOMES, pick, visit
from oomcheck.meta.values.draws import HIGH, LARGEST_DRAW, LOW, values_at
from oomcheck.meta.values.numbers import DrawnFloat
from oomcheck.meta.values.recipes import Origin, define
from oomcheck.patching import patch, require, wrap
from oomcheck.tracing.patches.picked_samples import with_largest_sample

Outcomes = Callable[..., Sequence[Any]]
"""Is given the real function and then its arguments. No outcomes leaves the draw to that function."""

_DRAWS_MASKS = "_compute_mask_indices"
_SAMPLES, _MOST_SIZES = 100_000, 4
_MOST_REPEATS = 1000
"""A line that draws more often in one step may be waiting for a number that it has not had yet."""


def _uniform(_: Any, low: Any = 0.0, high: Any = 1.0) -> Sequence[Any]:
    return [low + (high - low) * share for share in (HIGH, LOW)] if isinstance(hint(low + high), Real) else ()


def _range(_: Any, start: Any, stop: Any = None, step: Any = 1) -> Sequence[Any]:
    """The outcomes of `randrange`, the highest first: all of them if they are few, and otherwise the two ends."""
    start, stop = (0, start) if stop is None else (start, stop)
    count = -((start - stop) // step)
    if type(count) is not torch.SymInt and count <= MOST_OUTCOMES:
        return [start + step * index for index in reversed(range(count))]
    return [start + step * (count - 1), start] if count > 0 else ()


def _weight(item: Any) -> float:
    """A guess at which items of many need the most and the least memory."""
    if isinstance(item, Real):
        return float(item)
    if isinstance(item, list | tuple) and all(isinstance(each, Real) for each in item[:MOST_OUTCOMES]):
        return float(np.prod(item)) if len(item) <= MOST_OUTCOMES else len(item)
    return len(item) if isinstance(item, Sized) and getattr(item, "ndim", None) != 0 else 0


def _choice(_: Any, seq: Sequence[Any]) -> Sequence[Any]:
    """The outcomes of `choice`, the heaviest first: all the items if they are few, and otherwise the two ends."""
    if isinstance(seq, np.ndarray) and seq.ndim == 1 and seq.dtype.kind in "iuf" and len(seq) > MOST_OUTCOMES:
        return [seq.max(), seq.min()]
    if len(seq) > LARGEST_DRAW and not isinstance(seq, list | tuple | range):  # a data set, which is slow to read
        return ()
    ranked = sorted(seq, key=_weight, reverse=True) if not isinstance(seq, range) else seq[::-1]
    unranked = len(ranked) <= 2 * MOST_OUTCOMES and ranked and _weight(ranked[0]) == _weight(ranked[-1])
    return ranked if len(ranked) <= MOST_OUTCOMES or unranked else [ranked[0], ranked[-1]]


def _choices(
    real: Any, population: Sequence[Any], weights: Any = None, *, k: int = 1, cum_weights: Any = None
) -> Sequence[Any]:
    weights = weights if cum_weights is None else np.diff(cum_weights, prepend=0)
    possible = population if weights is None else [a for a, weight in zip(population, weights, strict=True) if weight]
    return [[item] * k for item in _choice(real, possible)]


def _sample(real: Any, population: Sequence[Any], k: int) -> Sequence[Any]:
    """The outcomes of `sample` of one item, or of several from a small population, in which each comes first once."""
    if k == 1 and len(population) > 2 * MOST_OUTCOMES:
        return _choices(real, population)
    if not k <= len(population) <= 2 * MOST_OUTCOMES:
        return ()
    ranked = sorted(population, key=_weight, reverse=True)
    return [(ranked[first:] + ranked[:first])[:k] for first in range(len(ranked))]


def _sampled(real: Any, *args: Any, **kwargs: Any) -> Sequence[Any]:
    """For a distribution with no ends: the highest and the lowest of many draws."""
    if not isinstance(real(*args, **kwargs), Real):
        return ()
    known, key = current().kept, (getattr(real, "func", real).__qualname__, repr((args, kwargs)))
    if key not in known:
        values = {real(*args, **kwargs) for _ in range(_SAMPLES)}
        known[key] = _choice(real, list(values)) if len(values) <= MOST_OUTCOMES else [max(values), min(values)]
    return cast(Sequence[Any], known[key])


def _of_arrays(outcomes: Outcomes, place_of_size: int) -> Outcomes:
    """Adapts `outcomes` to a function of NumPy's, which takes a `size`.

    All the numbers of a small array come out alike.
    """

    def with_size(real: Any, *args: Any, size: Any = None, dtype: Any = None, **kwargs: Any) -> Sequence[Any]:
        size = args[place_of_size] if len(args) > place_of_size else size
        if size is not None and np.prod(size) > LARGEST_DRAW:
            return ()
        found = outcomes(real, *args[:place_of_size], **kwargs)
        return found if size is None else [np.full(size, each, dtype) for each in found]

    return with_size


def _integers(real: Any, low: Any, high: Any = None, endpoint: bool = False) -> Sequence[Any]:
    return _range(real, low + endpoint) if high is None else _range(real, low, high + endpoint)


def _array_choice(real: Any, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Sequence[Any]:
    population: Any = range(a) if isinstance(a, int | np.integer) else np.asarray(a)
    if np.ndim(a) > 1 or (size is not None and np.prod(size) > LARGEST_DRAW):
        return ()
    if size is not None and not replace:
        return [np.reshape(each, size) for each in _sample(real, list(population), int(np.prod(size)))]
    return [item if size is None else np.full(size, item) for (item,) in _choices(real, population, p)]


def _permutation(real: Any, x: Any) -> Sequence[Any]:
    population = range(x) if isinstance(x, int | np.integer) else x
    return [np.array(each) for each in _sample(real, population, len(population))]


_PYTHON: dict[str, Outcomes] = {
    "random": _uniform,
    "uniform": _uniform,
    "randrange": _range,
    "randint": lambda real, a, b: _range(real, a, b + 1),
    "getrandbits": lambda real, k: _range(real, 2**k) if 2**k <= MOST_OUTCOMES else (),
    "choice": _choice,
    "choices": _choices,
    "sample": _sample,
    **dict.fromkeys(("gauss", "normalvariate", "lognormvariate", "triangular", "betavariate", "expovariate"), _sampled),
    **dict.fromkeys(("gammavariate", "paretovariate", "weibullvariate"), _sampled),
}
_NUMPY: dict[str, Outcomes] = {
    "random": _of_arrays(_uniform, 0),
    "uniform": _of_arrays(_uniform, 2),
    "choice": _array_choice,
    "permutation": _permutation,
    "standard_normal": _of_arrays(_sampled, 0),
    **dict.fromkeys(("poisson", "exponential", "geometric", "zipf"), _of_arrays(_sampled, 1)),
    **dict.fromkeys(("normal", "lognormal", "beta", "gamma", "binomial"), _of_arrays(_sampled, 2)),
}
_GENERATOR = {**_NUMPY, "integers": _of_arrays(_integers, 2)}
_LEGACY = {
    **_NUMPY,
    "randint": _GENERATOR["integers"],
    "random_sample": _NUMPY["random"],
    "rand": lambda real, *size: _NUMPY["random"](real, size or None),
    "randn": lambda real, *size: _NUMPY["standard_normal"](real, size or None),
}


def _is_decided() -> bool:
    """Whether the pass may choose how this draw comes out.

    It counts each draw of the script's own loop as a guess. Only the job's own calls qualify, since the standard
    library draws the names of its temporary files.
    """
    tracing = slot.tracing
    if tracing is None or not tracing.started or not is_foreign(sys._getframe(2).f_code.co_filename):
        return False
    is_the_loops = tracing.is_steered and not tracing.fetching
    if is_the_loops:
        tracing.unknowns.guess_count += 1
        tracing.unknowns.draw_count += 1
    return tracing.decides_draws or is_the_loops


def _turn(place: tuple[str, int, int]) -> int:
    """The index of the outcome that a draw of a script's loop takes in this step.

    One out of range means a real draw. The loop may be making data, so its draws are real, but for the second and next
    few steps of each line. Those take each outcome in turn, at a time when the optimizer has its state. The step after
    a jump takes the highest again, since what it is multiplied by may have grown.
    """
    tracing = current()
    steps = tracing.kept.setdefault(("steps that drew", *place[:2]), set())
    steps.add(len(tracing.recorder.programs))
    has_landed = len(steps) > 2 * MOST_OUTCOMES + 2 and len(tracing.recorder.programs) == tracing.unknowns.landed_in
    return -1 if place[2] != 1 else 0 if has_landed else len(steps) - 2


def draws_for_the_loop() -> bool:
    """Whether the operator that is running was called by the script's own loop."""
    tracing = current()
    return tracing.started and tracing.is_steered and not tracing.fetching and asked_by_user()


def end_in_turn() -> float | None:
    """For one number that the script's loop draws with PyTorch: 1 or 0 if that end of its range is due."""
    return {0: 1.0, 1: 0.0}.get(_turn(visit())) if draws_for_the_loop() else None


def give_drawn_value(result: torch.Tensor, name: str, operator: Any, args: Any, kwargs: Any) -> None:
    """Has one number that the loop draws on the card come out as it would on the host."""
    storage_of(result).value = None
    if not result._is_view():
        end = end_in_turn()
        draw = current().part(Noise).generator.random() if end is None else end
        value = values_at(name, operator, args, kwargs, draw)
        value = with_largest_sample(value.view(1), args) if name == "randint" else value
        define(result, lambda _: value.view(()), frozenset(), Origin.DRAWN)


def _is_few_numbers(value: Any) -> bool:
    """Whether a value is a number or a few, such as a height and a width. Anything more may be the script's data."""
    is_short = type(value) in (list, tuple) and len(value) <= _MOST_SIZES
    return all(map(_is_few_numbers, value)) if is_short else isinstance(value, Real)


def _draw(outcomes: Outcomes, real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The outcome that this pass or step takes of a draw, or a real draw where it has none to take."""
    place, turn = visit(), 0
    if place[2] > _MOST_REPEATS or (current().is_steered and not 0 <= (turn := _turn(place)) < 2 * MOST_OUTCOMES):
        return real(*args, **kwargs)
    try:
        found = outcomes(real, *args, **kwargs)
    except (TypeError, ValueError, ArithmeticError):  # arguments that the real function will refuse, or arrays of them
        found = ()
    if not len(found):
        return real(*args, **kwargs)
    if current().is_steered:
        drawn = real(*args, **kwargs)  # in any case, so that the generator moves on as in the real run
        return found[turn] if turn < len(found) and _is_few_numbers(found[0]) else drawn
    chosen = pick(found, place)
    return DrawnFloat.between(chosen, min(found), max(found)) if type(chosen) is float else chosen


def _function(outcomes: Outcomes, real: Callable[..., Any]) -> Callable[..., Any]:
    def draw(_: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_decided():
            return real(*args, **kwargs)
        return with_largest_sample(_draw(outcomes, real, args, kwargs), args)

    return _in_place_of(real, draw)


def _in_place_of(real: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """Binds `method` to the global generator under the name of `real`, since libraries get at it through `__self__`."""
    method.__name__, method.__qualname__, method.__doc__ = real.__name__, real.__qualname__, real.__doc__
    return MethodType(method, real.__self__)


def _method(outcomes: Outcomes, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def draw(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_decided() and not isinstance(self, random.SystemRandom):
            return with_largest_sample(_draw(outcomes, functools.partial(real, self), args, kwargs), args)
        return real(self, *args, **kwargs)

    return draw


def _shuffle(real: Callable[..., Any]) -> Callable[..., Any]:
    def shuffle(_: Any, x: Any) -> None:
        if _is_decided() and current().decides_draws and type(x) is list and (orders := _sample(real, x, len(x))):
            x[:] = pick(orders)
        else:
            real(x)

    return _in_place_of(real, shuffle)


def _subclass(original: type, methods: dict[str, Outcomes]) -> type:
    """A subclass of one of NumPy's generators, with draws that the pass decides.

    The originals are written in C and cannot be changed. Their instances pass for the subclass's.
    """
    passes = type("Passes", (type(original),), {"__instancecheck__": lambda _, value: isinstance(value, original)})
    decided = {name: _method(outcomes, require(original, name)) for name, outcomes in methods.items()}
    return passes(original.__name__, (original,), decided)


def install() -> None:
    for name, outcomes in _PYTHON.items():
        patch(random, name, _function(outcomes, require(random, name)))
        patch(random.Random, name, _method(outcomes, require(random.Random, name)))
    for name, outcomes in _LEGACY.items():
        patch(np.random, name, _function(outcomes, require(np.random, name)))
    for module in (random, np.random):
        patch(module, "shuffle", _shuffle(module.shuffle))
    generator = _subclass(np.random.Generator, _GENERATOR)
    patch(np.random, "Generator", generator)
    patch(np.random, "RandomState", _subclass(np.random.RandomState, _LEGACY))
    wrap(np.random, "default_rng", lambda real, *args, **kwargs: generator(real(*args, **kwargs).bit_generator))


def _any_mask(shape: Sequence[Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    current().guess(stated("SpecAugment's masks are random, so every frame is taken to be masked."))
    return reading.on_cpu(shape, torch.bool)


def leave_masks_open(model: torch.nn.Module) -> None:
    """Has a speech model's SpecAugment masks be unknown, at symbolic sizes.

    Each speech model of transformers has a copy of one function that draws masks in NumPy, at concrete sizes.
    """
    for name in {type(module).__module__ for module in model.modules()}:
        if name.startswith("transformers.") and hasattr(sys.modules[name], _DRAWS_MASKS):
            patch(sys.modules[name], _DRAWS_MASKS, _any_mask)


def seed(number: int = 0) -> None:
    """Seeds Python, NumPy and PyTorch, so that every step draws the same numbers, and so does every run."""
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
