"""Validates plain data against the settings, and words pydantic's findings for the person who wrote the config."""

import json
from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ValidationError

from oomcheck.config.settings import Section, Settings
from oomcheck.errors import InputError
from oomcheck.suggest import suggest

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def validate(plain: dict[str, Any]) -> Settings:
    """The settings that the data gives. Raises an InputError for one finding, an unknown key before any other."""
    try:
        return Settings.model_validate(plain)
    except ValidationError as failure:
        findings = [(_place(plain, found["loc"], found["type"]), found) for found in failure.errors()]
    # A union reports once for each of its members; the member that got furthest is the one that was meant.
    unknown = [finding for finding in findings if finding[1]["type"] == "extra_forbidden"]
    first = (unknown or findings)[0][0]
    related = [finding for finding in findings if finding[0][: len(first)] == first]
    raise _explain(*max(related, key=lambda finding: (len(finding[0]), "ctx" in finding[1])))


def _place(value: Any, location: tuple[Any, ...], kind: str) -> tuple[Any, ...]:
    """Pydantic's location without the names of union members."""
    place = []
    for part in location[:-1] if kind == "missing" else location:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            place.append(part)
            value = value[part]
    return (*place, location[-1]) if kind == "missing" else tuple(place)


def _members(annotation: Any) -> list[Any]:
    union = get_origin(annotation) in (Union, UnionType)
    return [member for member in get_args(annotation) if member is not NoneType] if union else [annotation]


def _is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def _expected(place: tuple[Any, ...]) -> list[Any]:
    """The types that a key may have."""
    kinds: list[Any] = [Settings]
    for part in place:
        inner = [
            kind.model_fields[part].annotation for kind in kinds if _is_section(kind) and part in kind.model_fields
        ]
        inner += [get_args(kind)[-1] for kind in kinds if get_origin(kind) in (dict, list)]
        members = (member for annotation in inner for member in _members(annotation))
        kinds = [get_args(member)[0] if get_origin(member) is Annotated else member for member in members]
    return kinds


def _all_keys(section: Any = Settings, prefix: str = "") -> Iterator[str]:
    """Every dotted key of a section, but for those inside `evaluation`."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in _members(field.annotation):
            if _is_section(kind) and name != "evaluation":
                yield from _all_keys(kind, f"{prefix}{name}.")


def _explain(place: tuple[Any, ...], found: Mapping[str, Any]) -> InputError:
    """One of pydantic's findings as an InputError with a remedy."""
    key, value, kinds = ".".join(map(str, place)), found["input"], _expected(place)
    shown = json.dumps(value, ensure_ascii=False, skipkeys=True)
    shown = shown if len(shown) <= 60 else f"{shown[:57]}..."
    if found["type"] in ("extra_forbidden", "invalid_key"):
        return InputError("unknown key", _unknown_key_remedy(place), key=key)
    if found["type"] == "missing":
        return InputError("this key is required", f"Add it, as {_describe(kinds)}.", key=key)
    if found["loc"][-1] == "[key]":
        return InputError("a name must be text", "Start it with a letter.", key=key)
    for bound, words in _BOUNDS.items():
        if bound in found.get("ctx", {}):
            return InputError(f"{shown} is out of range", f"It must be {words} {found['ctx'][bound]:,}.", key=key)
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if choices and int not in kinds:
        return InputError(f"{shown} is not allowed here", suggest(value, choices), key=key)
    sections = [kind for kind in kinds if _is_section(kind)]
    if sections:
        remedy = f"Its keys are: {', '.join(sections[0].model_fields)}."
    elif isinstance(value, str) and value.replace(".", "", 1).isdigit() and {int, float} & set(kinds):
        remedy = "Remove the quotes."
    else:
        remedy = f"Write {_describe(kinds)} here."
    return InputError(f"expected {_describe(kinds)}, but got {shown}", remedy, key=key)


def _describe(kinds: list[Any]) -> str:
    return " or ".join(
        f"one of {', '.join(get_args(kind))}"
        if get_origin(kind) is Literal
        else _KINDS.get(get_origin(kind) or kind, "a mapping")
        for kind in kinds
    )


def _unknown_key_remedy(place: tuple[Any, ...]) -> str:
    name = str(place[-1])
    known = [key for kind in _expected(place[:-1]) if _is_section(kind) for key in kind.model_fields]
    if elsewhere := [key for key in _all_keys() if key.rpartition(".")[2] == name]:
        return f"Did you mean {' or '.join(f'`{key}`' for key in elsewhere)}?"
    if ":" in name:
        return "Put a space after the colon."
    remedy = suggest(name, known if len(place) > 1 else [*known, "_BASE_"], "keys here")
    if "args" in known and not remedy.startswith("Did"):
        return f"If it is an argument, put it under `args`. {remedy}"
    return remedy
