"""Sketches the arguments of a factory from its signature. One that is a dataclass is spelled out by its fields."""

import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any

from oomcheck.config.arguments import CLASS_KEY, names_beside
from oomcheck.starter import guesses
from oomcheck.starter.sketch import Sketch

_SETTINGS = re.compile(r"(model_?)?(config|cfg|conf|args|params|hparams)")
_DEEPEST = 4


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def sketch_arguments(factory: Callable[..., Any], given: Mapping[str, Any]) -> Sketch:
    """A sketch of the factory's arguments: the `given` ones, guesses for other required ones, and the defaults.

    `given` may name a field of a dataclass, as `config.n_layer`.
    """
    return _sketch(factory, given, names_beside(factory), _DEEPEST)


def _sketch(function: Callable[..., Any], given: Mapping[str, Any], beside: Mapping[str, Any], depth: int) -> Sketch:
    sketch = Sketch(args={name: value for name, value in given.items() if "." not in name})
    for parameter in named_parameters(function):
        name, needed = parameter.name, parameter.default is parameter.empty
        fields = {key.partition(".")[2]: value for key, value in given.items() if key.startswith(f"{name}.")}
        whole = given.get(name, {})
        wanted = (needed or fields or whole) and isinstance(whole, dict) and CLASS_KEY not in whole
        if wanted and depth and (kind := _dataclass_of(function, parameter)):
            inner = _sketch(kind, whole | fields, beside, depth - 1)
            short = kind.__name__
            written = short if beside.get(short) is kind else f"{kind.__module__}:{kind.__qualname__}"
            sketch.args[name], sketch.default_fields[name] = {CLASS_KEY: written, **inner.args}, inner.default_args
            sketch.guessed_args += [f"{name}.{each.partition('.')[0]}" for each in inner.guessed_args]
        elif fields and isinstance(whole, dict):
            sketch.args[name] = whole | fields
        elif needed and name not in given:
            sketch.args[name] = guesses.argument(name, parameter.annotation)
            sketch.guessed_args.append(name)
        elif name not in given and isinstance(parameter.default, int | float | str):
            sketch.default_args[name] = parameter.default
    known = {parameter.name for parameter in named_parameters(function)}
    # Building then fails on a name that is wrong, where dropping it would check another model.
    sketch.args |= {key: value for key, value in given.items() if key.partition(".")[0] not in known}
    return sketch


def _dataclass_of(function: Callable[..., Any], parameter: inspect.Parameter) -> type | None:
    """The dataclass in a parameter's annotation. For a bare `config`, as nanoGPT's, the dataclass in the same file."""
    names, annotation = names_beside(function), parameter.annotation
    if annotation is not parameter.empty:
        if isinstance(annotation, str):
            return next(iter(_dataclasses([names.get(word) for word in re.findall(r"\w+", annotation)])), None)
        return next(iter(_dataclasses([annotation, *typing.get_args(annotation)])), None)
    if not _SETTINGS.fullmatch(parameter.name):
        return None
    found = _dataclasses(list(names.values()))
    alike = [kind for kind in found if kind.__name__.startswith(getattr(function, "__name__", "?"))]
    settings = [kind for kind in found if _SETTINGS.search(kind.__name__.lower())]
    return next((each[0] for each in (alike, settings, found) if len(each) == 1), None)


def _dataclasses(candidates: list[Any]) -> list[type]:
    return [each for each in candidates if isinstance(each, type) and dataclasses.is_dataclass(each)]
