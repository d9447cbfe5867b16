"""Small pieces of text that every format writes alike."""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from oomcheck.errors import InputError
from oomcheck.report.logs import defused
from oomcheck.units import format_bytes

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LIBRARY_FOLDER = re.compile(r"""(?<![^\s(\["'`])[^\s(\["'`]*[/\\](?:site|dist)-packages[/\\]""")


def printable(text: str) -> str:
    """The text on one line, with control characters spelled out, so a name cannot steer a terminal or break XML."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return defused("\n".join(map(printable, text.split("\n"))))


def nearby(text: str) -> str:
    """Writes the paths below the working folder relative to it, and an installed library's from its package on."""
    if "-packages" in text:
        for entry in sys.path:  # unlike the pattern, these may hold spaces
            text = text.replace(os.path.join(entry, ""), "") if entry.endswith("-packages") else text
        text = _LIBRARY_FOLDER.sub("", text)
    try:
        folder = os.path.join(os.getcwd(), "")
    except OSError:
        return text
    return re.sub(rf"(?<![\w./\\-]){re.escape(folder)}", "", text) if len(folder) > 1 else text


def place(line: str) -> str:
    """A `file.py:12` made short enough for a table: an installed library's is given from its package on."""
    return nearby(re.split(r"[/\\](?:site|dist)-packages[/\\]", line)[-1])


def rounded_count(number: int) -> str:
    """A count in three digits at most, such as `124M` or `8.03B`."""
    for scale, letter in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K")):
        if number >= scale * 0.9995:
            return f"{number / scale:.3g}{letter}"
    return str(number)


def percent(share: float) -> str:
    """A share as a percentage, which never rounds something to nothing, or nearly all to all."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def signed_bytes(change: int) -> str:
    return f"{'-' if change < 0 else '+'}{format_bytes(abs(change))}"


def tensor(shape: Sequence[int], dtype: str) -> str:
    """A dtype and shape such as `float32[20, 1650, 29]`, or "" for no shape, as a buffer inside a kernel has."""
    return f"{dtype.removeprefix('torch.')}{list(shape)}" if shape else ""


def set_flags(changes: Mapping[str, Any]) -> str:
    """The flags that make these changes, ready to paste into a shell."""
    return " ".join(f"--set {shlex.quote(f'{key}={yaml_value(value)}')}" for key, value in changes.items())


def yaml_value(value: Any) -> str:
    """Text that `--set` reads back as `value`."""
    from oomcheck.config import parse_assignment

    try:
        if isinstance(value, str) and parse_assignment(f"key={value}")[1] == value:
            return value
    except InputError:
        pass
    return json.dumps(value, ensure_ascii=False, default=str)
