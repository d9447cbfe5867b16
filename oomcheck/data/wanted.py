"""A column that a dim asks for."""

from typing import NamedTuple


class Wanted(NamedTuple):
    column: str
    key: str
    """The dim's dotted key in the config."""
    measure: str | None = None
    tokenizer: str | None = None
