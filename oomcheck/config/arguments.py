"""Builds those of a factory's arguments that are objects, such as the dataclass that many models take."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from oomcheck.config.references import resolve
from oomcheck.errors import InputError
from oomcheck.suggest import suggest

CLASS_KEY = "_CLASS_"


def built_arguments(args: Mapping[str, Any], factory: Callable[..., Any], key: str) -> dict[str, Any]:
    """`args`, in which each mapping with `_CLASS_` has become that class, called with the mapping's other keys.

    `key` is the config's key of `args`.
    """
    return {name: _built(value, factory, f"{key}.{name}") for name, value in args.items()}


def names_beside(factory: Callable[..., Any]) -> Mapping[str, Any]:
    """The globals of the module that defines the factory."""
    module = inspect.getmodule(factory)
    return vars(module) if module else {}


def _built(value: Any, factory: Callable[..., Any], key: str) -> Any:
    if not (isinstance(value, dict) and CLASS_KEY in value):
        return value
    kind = _class(str(value[CLASS_KEY]), factory, f"{key}.{CLASS_KEY}")
    fields = built_arguments({name: each for name, each in value.items() if name != CLASS_KEY}, factory, key)
    try:
        inspect.signature(kind).bind(**fields)
    except TypeError as error:
        remedy = f"It takes {', '.join(inspect.signature(kind).parameters)}."
        raise InputError(f"{value[CLASS_KEY]} cannot be built: {error}", remedy, key=key) from None
    except ValueError:  # a built-in class has no signature
        pass
    return kind(**fields)


def _class(name: str, factory: Callable[..., Any], key: str) -> Any:
    """The class that `name` refers to. A bare name is looked up in the factory's module."""
    if ":" in name:
        return resolve(name, key)
    known = {each: found for each, found in names_beside(factory).items() if isinstance(found, type)}
    if name not in known:
        remedy = f"{suggest(name, known, 'classes')} Name one from elsewhere as package.module:Name."
        raise InputError(f"the factory's module has no class `{name}`", remedy.strip(), key=key)
    return known[name]
