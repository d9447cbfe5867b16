"""Sketches a user's own model: reads the signatures, then tries likely inputs until forward takes them."""

from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn

from oomcheck.config.arguments import built_arguments
from oomcheck.config.references import resolve
from oomcheck.errors import InputError
from oomcheck.starter import guesses
from oomcheck.starter.arguments import named_parameters, sketch_arguments
from oomcheck.starter.guesses import Spec
from oomcheck.starter.sketch import Sketch

_BATCH = 2
_MOST_TRIES = 100
_MOST_REAL_PARAMETERS = 50_000_000
"""A model this small is also tried with real values, since one that branches on them cannot run on meta tensors."""


def sketch_factory(reference: str, given: dict[str, Any]) -> Sketch:
    factory = resolve(reference)
    if not callable(factory):
        raise InputError(f"{reference} is neither a class nor a function", "Name one that makes the model.")
    sketch = sketch_arguments(factory, given)
    model = _build(factory, sketch)
    if model is None and not (isinstance(factory, type) and issubclass(factory, nn.Module)):
        raise InputError(f"{reference} does not return a torch.nn.Module", "Name a class or function that makes one.")
    parameters = named_parameters(model.forward) if model is not None else named_parameters(factory.forward)[1:]
    names = [each.name for each in parameters if each.default is each.empty or guesses.is_labels(each.name)]
    names = names or [each.name for each in parameters[:1]] or ["x"]
    sketch.optional_inputs = [each.name for each in parameters if each.name not in names]
    options = [guesses.tensors(name, model) for name in names]
    for built in _forms(factory, sketch, model):
        for inputs, dims in islice(_candidates(names, options), _MOST_TRIES):
            if _describe_output(sketch, built, inputs, dims):
                return sketch
    sketch.inputs = {name: specs[0] for name, specs in zip(names, options, strict=True)}
    sketch.dims = _used(sketch.inputs, guesses.DIMS)
    sketch.loss, sketch.targets = "cross_entropy", {"labels": {"shape": ["batch"], "dtype": "int64"}}
    return sketch


def _build(factory: Callable[..., Any], sketch: Sketch) -> nn.Module | None:
    """The model on the meta device, or None if it cannot be built here.

    The check that follows says why, with the user's own line.
    """
    try:
        with torch.device("meta"):
            model = factory(**built_arguments(sketch.args, factory, "model.args"))
    except InputError:
        raise
    except Exception as error:
        if isinstance(factory, type):
            return None
        remedy = "Give its arguments with --arg NAME=VALUE, or name the model's class."
        raise InputError(f"the model could not be built: {type(error).__name__}: {error}", remedy) from None
    return model if isinstance(model, nn.Module) else None


def _forms(factory: Callable[..., Any], sketch: Sketch, model: nn.Module | None) -> Iterator[nn.Module]:
    """The model on the meta device, and then with real values if it is small enough."""
    if model is not None:
        yield model
        if sum(parameter.numel() for parameter in model.parameters()) <= _MOST_REAL_PARAMETERS:
            yield factory(**built_arguments(sketch.args, factory, "model.args"))


def _candidates(names: list[str], options: list[list[Spec]]) -> Iterator[tuple[dict[str, Spec], dict[str, int]]]:
    """The inputs and dims to try: the likelier tensors first, each at every size that makes a difference to it."""
    most = max(int(10_000 ** (1 / len(names))), 1)
    for picks in sorted(product(*(range(min(len(specs), most)) for specs in options)), key=sum):
        inputs = {name: specs[pick] for name, specs, pick in zip(names, options, picks, strict=True)}
        dims = _used(inputs, guesses.DIMS)
        yield from ((inputs, {**dims, **sizes}) for sizes in guesses.OTHER_SIZES if sizes.keys() <= dims.keys())


def _used(inputs: Mapping[str, Spec], dims: Mapping[str, int]) -> dict[str, int]:
    """The dims that the inputs are written in."""
    used = [size for spec in inputs.values() for size in spec.get("shape") or spec.values()]
    return {name: value for name, value in dims.items() if name in used}


def _forward(model: nn.Module, inputs: Mapping[str, Spec], sizes: Mapping[str, int]) -> Any:
    def make(spec: Spec) -> Tensor:
        if "lengths_of" in spec:
            return torch.full((sizes["batch"],), sizes[spec["lengths_of"]], device="cpu")
        shape = [sizes.get(size, size) for size in spec.get("shape") or ["batch", spec["mask_of"]]]
        return torch.ones(shape, dtype=getattr(torch, spec.get("dtype", "float32" if "shape" in spec else "int64")))

    with torch.no_grad(), next(model.parameters()).device:
        return model(**{name: make(spec) for name, spec in inputs.items()})


def _describe_output(sketch: Sketch, model: nn.Module, inputs: dict[str, Spec], dims: dict[str, int]) -> bool:
    """Fills in the sketch if forward takes these inputs and gives something to train on."""
    sizes = {"batch": _BATCH, **dims}
    try:
        choice, output = _trainable(_forward(model, inputs, sizes))
    except Exception:
        return False
    sketch.inputs, sketch.dims, sketch.output = inputs, dims, choice
    if not output.dim():
        return True
    shape = _in_dims(list(output.shape), model, inputs, sizes)
    if output.dim() in (2, 3) and isinstance(shape[-1], int) and shape[-1] > 1:
        sketch.loss, sketch.targets = "cross_entropy", {"labels": {"shape": shape[:-1], "dtype": "int64"}}
    else:
        sketch.loss, sketch.targets = "mse", {"labels": {"shape": shape}}
    return True


def _trainable(output: Any) -> tuple[int | str | None, Tensor]:
    """The index or key, and the tensor, of the loss in what forward returned, or failing that of the first scores."""
    if isinstance(output, Tensor):
        return None, output
    named = output if isinstance(output, Mapping) else getattr(output, "__dict__", None)
    parts = named.items() if named else enumerate(output)
    found = [(key, part) for key, part in parts if isinstance(part, Tensor) and part.is_floating_point()]
    return min(found, key=lambda pair: (pair[0] != "loss", pair[1].dim() > 0))


def _in_dims(shape: list[int], model: nn.Module, inputs: dict[str, Spec], sizes: dict[str, int]) -> list[int | str]:
    """Writes each size of the output in the dim that it follows, so the labels stay right when the user edits a dim."""
    written: list[int | str] = list(shape)
    for name, value in sizes.items():
        try:
            doubled = _trainable(_forward(model, inputs, {**sizes, name: 2 * value}))[1].shape
        except Exception:
            continue
        for axis, (before, after) in enumerate(zip(shape, doubled, strict=False)):
            if (gain := after - before) > 0 and (value % gain == 0 or gain % value == 0):
                written[axis] = _linear(name, Fraction(gain, value), before - gain)
    return written


def _linear(dim: str, slope: Fraction, offset: int) -> str:
    """The text of `dim * slope + offset`. The slope is a whole number, or one over a whole number."""
    scaled = dim
    if slope > 1:
        scaled += f" * {slope.numerator}"
    elif slope < 1:
        scaled += f" // {slope.denominator}"
    return f"{scaled} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else scaled
