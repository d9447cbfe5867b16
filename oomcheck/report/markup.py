"""HTML that escapes by default: any text that is not already `Markup` stays text."""

from collections.abc import Iterable
from functools import cache
from html import escape
from pathlib import Path
from string import Template

from oomcheck.report.wording import nearby, printable_lines


class Markup(str):
    """Text that is HTML already."""


Content = str | Iterable["Content"]


def join(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(escape(printable_lines(nearby(content))))
    return Markup("".join(map(join, content)))


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """`class_` is written `class`, and `aria_label` `aria-label`. An attribute that is None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{join(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{join(content)}</{name}>")


def fill(template: str, **slots: Content) -> Markup:
    return Markup(Template(asset(template)).substitute({name: join(content) for name, content in slots.items()}))


@cache
def asset(name: str) -> Markup:
    return Markup((Path(__file__).with_name("templates") / name).read_text(encoding="utf-8"))
