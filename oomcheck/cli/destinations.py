"""Which reports `run` makes, and where each goes."""

import os
import sys
from collections.abc import Sequence
from enum import Enum
from importlib import import_module
from typing import NamedTuple

from oomcheck.cli.files import deliver
from oomcheck.cli.terminal import screen_for
from oomcheck.errors import InputError
from oomcheck.report.outcome import Outcome


class Format(str, Enum):
    text = "text"
    json = "json"
    markdown = "markdown"
    junit = "junit"
    github = "github"
    html = "html"


_BY_SUFFIX = {".json": Format.json, ".md": Format.markdown, ".xml": Format.junit, ".html": Format.html}
_READ_BY_CI = (Format.github, Format.junit, Format.markdown)
"""A missing or stale one of these would show a failed check as none, or as the last good one."""


class Destination(NamedTuple):
    format: Format
    path: str | None
    """None for standard output."""

    def send(self, outcomes: Sequence[Outcome], *, verbose: bool) -> None:
        """With no result at all, only CI's formats are written, so a mistake does not replace a good baseline."""
        if not any(outcome.result for outcome in outcomes) and self.format not in _READ_BY_CI:
            return
        render = import_module(f"oomcheck.report.{self.format.value}").render
        if self.format is Format.text:
            deliver(render(outcomes, screen_for(None if self.path else sys.stdout), verbose=verbose), self.path)
        else:
            deliver(render(outcomes, verbose=verbose), self.path)


def destinations(format: Format | None, output: str | None, also: Sequence[str]) -> list[Destination]:
    """Files come first, so that a closed pipe costs none of them."""
    by_name = _BY_SUFFIX.get(os.path.splitext(output or "")[1].lower(), Format.text)
    return [*map(_parse_also, also), Destination(format or by_name, output)]


def _parse_also(text: str) -> Destination:
    name, _, path = text.partition("=")
    if name not in Format.__members__ or not path:
        remedy = f"Write FORMAT=FILE, as in html=report.html. The formats are {', '.join(Format.__members__)}."
        raise InputError(f"--also cannot take {text!r}", remedy)
    return Destination(Format(name), path)
