"""HTML from Jinja2 templates. Any text that is not already `Markup` stays text."""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from oomcheck.report.wording import nearby, printable_lines

__all__ = ["Markup", "fill"]


def _as_shown(value: Any) -> Any:
    return printable_lines(nearby(value)) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("oomcheck.report"),
        autoescape=True,
        finalize=_as_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def fill(template: str, **names: Any) -> Markup:
    return Markup(_templates().get_template(template).render(names))
