"""Notes where a script's settings may come from: the flags that it declares, and the user's files that it reads."""

import argparse
import builtins
import enum
import io
import os
import sys
from dataclasses import dataclass
from typing import Any

from oomcheck.locations import is_users
from oomcheck.meta.state import slot
from oomcheck.patching import patch, wrap
from oomcheck.trace.script import Flag, Sources

_SUFFIXES = (".py", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin", ".ipynb")
_MOST_FILES = 400


@dataclass
class FilesOpened:
    count: int = 0
    """For reading, by the script itself and not by its loaders."""


class SourceWatcher:
    def __init__(self) -> None:
        """Watches for the rest of this process."""
        self._flags: dict[str, Flag] = {}
        self._files: dict[str, None] = {}
        wrap(argparse.ArgumentParser, "parse_known_args", self._parse)
        wrap(io, "open", self._open)
        patch(builtins, "open", io.open)

    @property
    def sources(self) -> Sources:
        return Sources(os.path.basename(sys.argv[0]), list(self._flags.values()), list(self._files))

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened = original(file, mode, *args, **kwargs)
        if slot.tracing and "r" in mode and not slot.tracing.fetching:
            slot.tracing.part(FilesOpened).count += 1
        name = os.fspath(file) if isinstance(file, str | os.PathLike) else None
        is_wanted = (
            isinstance(name, str) and name.endswith(_SUFFIXES) and "r" in mode and len(self._files) < _MOST_FILES
        )
        if is_wanted and is_users(path := os.path.abspath(str(name))):
            self._files[path] = None
        return opened

    def _parse(self, original: Any, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        parsed = original(parser, *args, **kwargs)
        if any(action.nargs == argparse.REMAINDER and "script" in action.dest for action in parser._actions):
            return parsed  # a launcher's, whose flags go before the script
        for action in parser._actions:
            value = getattr(parsed[0], action.dest, action.default)
            value = value.value if isinstance(value, enum.Enum) else value
            is_switch = action.nargs == 0
            if action.option_strings and type(value) in (int, bool, str, type(None)) and value != argparse.SUPPRESS:
                option = next(
                    (each for each in action.option_strings if each.startswith("--")), action.option_strings[0]
                )
                if not (is_switch and action.const is False):
                    self._flags[option] = Flag(option, action.option_strings, value, is_switch)
        return parsed
