"""Sizes in bytes, to and from text."""

import re
from fractions import Fraction

from oomcheck.errors import InputError

SIZE_PATTERN = r"^\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([KkMmGgTt])([Ii]?))?[Bb]?\s*$"
_BINARY_UNITS = ("KiB", "MiB", "GiB", "TiB")


def parse_size(text: str | int) -> int:
    """The bytes in `24GiB`, `24 GB` or `500MiB`. GB is 10^9 and GiB is 2^30; a bare number is bytes."""
    match = re.match(SIZE_PATTERN, str(text), re.ASCII)
    if not match:
        raise InputError(f"{str(text)[:60]!r} is not a size", "Write a number and a unit, such as 24GiB or 500 MB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(Fraction(number) * Fraction(1024 if binary else 1000) ** power)


def format_bytes(size: float) -> str:
    """A size in binary units, such as `512 B`, `1.50 MiB` or `93.33 GiB`."""
    if abs(size) < 1024:
        return f"{size:.0f} B"
    for unit in _BINARY_UNITS:  # noqa: B007
        size /= 1024
        if round(abs(size), 2) < 1024:
            break
    return f"{size:.2f} {unit}"


def counted(number: int, noun: str) -> str:
    """The number with its noun in the singular or plural, such as `1 step` or `1,200 batches`."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"
