"""Writes the tables of commands, flags and config keys into the manual, from the code.

Usage: python -m tools.manual
"""

from collections import defaultdict
from typing import Any

import typer

from oomcheck.cli.app import app
from oomcheck.config import settings
from oomcheck.config.schema import descriptions_of_keys
from tools import markdown


def command_tables() -> dict[str, str]:
    group: Any = typer.main.get_command(app)
    takers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, command in group.commands.items():
        for flag in (each for each in command.params if each.param_type_name == "option"):
            words = ", ".join(flag.opts) + (f" {flag.metavar}" if flag.metavar else "")
            takers[words, flag.help].append(name)
    commands = ((f"`{name}`", " ".join(command.help.split())) for name, command in group.commands.items())
    flags = ((f"`{words}`", ", ".join(names), meaning) for (words, meaning), names in takers.items())
    return {
        "commands": markdown.table(("Command", "Does"), commands),
        "flags": markdown.table(("Flag", "Of", "Meaning"), flags),
    }


def _default(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, int | float) else f"`{value}`" if value and isinstance(value, str) else ""


def key_tables() -> dict[str, str]:
    described = {place: " ".join(about["description"].split()) for place, about in descriptions_of_keys()}
    return {
        section.__name__: markdown.table(
            ("Key", "Default", "Meaning"),
            (
                (f"`{key}`", _default(field.default), described[section.__name__, key])
                for key, field in section.model_fields.items()
            ),
        )
        for section in settings.Section.__subclasses__()
    }


PAGES = {"cli.md": command_tables, "config.md": key_tables}

if __name__ == "__main__":
    for page, tables in PAGES.items():
        markdown.fill(markdown.DOCS / page, tables())
