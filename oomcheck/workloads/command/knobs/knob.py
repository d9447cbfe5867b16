"""A place in a text where a setting is written, or could be."""

import json
from collections.abc import Callable
from typing import NamedTuple

Value = int | bool | str | None
Spelling = Callable[[Value], str]


def as_word(value: Value) -> str:
    """A value as a shell's word. Python's spelling of a truth value is the one that all parsers take."""
    return str(value)


def as_yaml(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def as_python(value: Value) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


class Gap(NamedTuple):
    """Where a further setting can go, and its form, with `{name}` and `{value}`."""

    at: int
    form: str


class Knob(NamedTuple):
    name: str
    """The name that the user knows, such as `--bs` or `train.micro_batch`. It is "" for a bare number."""
    value: Value
    start: int
    end: int
    spelling: Spelling
    form: str = "{value}"
    gap: Gap | None = None
    """Where a further setting can go beside this one."""
    file: str = ""
    """The file's path from the working folder, or "" for the command itself."""

    @property
    def key(self) -> str:
        """The last part of the name, as a Python identifier would spell it."""
        return self.name.rpartition(".")[2].lstrip("-+").replace("-", "_").lower()

    def written(self, value: Value) -> str:
        return self.form.replace("{value}", self.spelling(value))

    def beside(self, key: str) -> "Knob | None":
        """A knob that adds a setting of this name beside this one, or None if there is no place for it."""
        if self.gap is None:
            return None
        prefix = self.name[: len(self.name) - len(self.key)]
        form = self.gap.form.replace("{name}", key).replace("{prefix}", prefix)
        return Knob(prefix + key, None, self.gap.at, self.gap.at, self.spelling, form, None, self.file)


def read_value(text: str) -> Value:
    if text.isascii() and text.replace("_", "").isdecimal():
        return int(text.replace("_", ""))
    return {"true": True, "false": False, "null": None, "none": None}.get(text.lower(), text)
