"""Settings as JSON that keeps what plain JSON loses: tuples, and keys that are not strings."""

from typing import Any

from oomcheck.errors import InputError

_TUPLE, _ITEMS = "\0tuple", "\0items"


def encode(value: Any, key: str = "") -> Any:
    """`value` as data for JSON that `decode` restores. `key` is its config key, for an error."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, key) for item in value]
        return items if isinstance(value, list) else {_TUPLE: items}
    if isinstance(value, dict):
        pairs = [(encode(name, key), encode(item, f"{key}.{name}".lstrip("."))) for name, item in value.items()]
        return dict(pairs) if all(isinstance(name, str) for name in value) else {_ITEMS: pairs}
    raise InputError(
        f"a {type(value).__name__} cannot be passed to the process that traces the job",
        "Use numbers, text, lists and mappings here, and build other objects inside the factory.",
        key=key,
    )


def decode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TUPLE in value:
        return tuple(decode(value[_TUPLE]))
    return {decode(name): decode(item) for name, item in value.get(_ITEMS, value.items())}
