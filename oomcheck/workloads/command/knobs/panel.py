"""All the knobs of a job, and the config's keys that turn some of them."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from oomcheck.command.patches import diff_of, patched, read_text
from oomcheck.command.words import command_text
from oomcheck.config.settings import Settings
from oomcheck.trace.script import Sources
from oomcheck.workloads.command.knobs.in_files import knobs_in_file
from oomcheck.workloads.command.knobs.in_shell import absent_flags, knobs_in_shell
from oomcheck.workloads.command.knobs.knob import Knob, Value, as_word, read_value

Turns = Mapping[Knob, Value]
_LARGEST_FILE = 2**20
_SHELL_SCRIPT = re.compile(r"[\w./-]+\.(?:sh|bash|sbatch|slurm|ipynb)\b|\./[\w/-]+(?!\S)")
_READ_VARIABLE = re.compile(r"""(?:environ\.get|getenv)\(\s*["'](\w+)["']\s*,\s*["']?([\w-]+)["']?\s*\)""")


class Panel:
    def __init__(self, settings: Settings, sources: Sources) -> None:
        assert settings.command is not None and settings.folder
        self._settings, self._sources, self._folder = settings, sources, settings.folder
        self._command = command_text(settings.command)
        self._patched = patched(settings.patch, self._folder) if settings.patch else {}

    @cached_property
    def _texts(self) -> dict[str, str]:
        """The texts that may hold knobs, by path.

        First comes the command, then its shell scripts, the settings that it names, and what the script read, the
        latest first.
        """
        texts = {"": self._command}
        names = _SHELL_SCRIPT.findall(self._command)
        if re.search(r"\bmake\b", self._command):
            names.append("Makefile")
        for name in names:  # it grows by the scripts that these name
            if (path := self._inside(name)) and path not in texts and (text := self._text(path)):
                texts[path] = text
                names += _SHELL_SCRIPT.findall(text)
        given = (word.strip("'\"") for text in texts.values() for word in re.split(r"[\s=]", text))
        read = [*(word for word in given if word.endswith((".yaml", ".yml", ".json"))), *reversed(self._sources.files)]
        for path in filter(None, map(self._inside, sorted(read, key=lambda name: name.endswith(".py")))):
            if path not in texts and (text := self._text(path)):
                texts[path] = text
        return texts

    def _inside(self, name: str) -> str | None:
        """A file's path from the working folder, or None if it is outside, where `patch` changes nothing."""
        path = os.path.relpath(os.path.realpath(os.path.join(self._folder, name)), os.path.realpath(self._folder))
        return None if path.startswith(os.pardir) or not path.isprintable() else path

    def _text(self, path: str) -> str | None:
        with contextlib.suppress(OSError):
            if os.path.getsize(whole := os.path.join(self._folder, path)) <= _LARGEST_FILE:
                return self._patched.get(path) or read_text(whole)
        return None

    @cached_property
    def knobs(self) -> list[Knob]:
        """All the knobs. Those that are likelier to be in force, and easier to turn, come first."""
        in_files = [
            knob._replace(file=path) for path, text in self._texts.items() if path for knob in knobs_in_file(path, text)
        ]
        in_code = [knob for knob in in_files if knob.file.endswith(".py")]
        in_settings = [knob for knob in in_files if not knob.file.endswith(".py")]
        return [*knobs_in_shell(self._command), *in_settings, *self._left_out(), *in_code]

    def _left_out(self) -> Iterator[Knob]:
        """The flags and the variables that the command could give, and does not."""
        program = re.compile(rf"^(?![ \t]*#).*?\b(?=\S*{re.escape(self._sources.program.removesuffix('.py'))}\b)", re.M)
        shells = {
            path: text
            for path, text in self._texts.items()
            if not path or _SHELL_SCRIPT.fullmatch(path) or path == "Makefile"
        }
        starts = ((path, found.end()) for path, text in shells.items() for found in program.finditer(text))
        path, start = next((each for each in starts if not each[0].endswith(".ipynb")), ("", 0))
        yield from (knob._replace(file=path) for knob in absent_flags(self._texts[path], start, self._sources.flags))
        for name, default in _READ_VARIABLE.findall("\n".join(self._texts.values())):
            if f"{name}=" not in self._command:
                yield Knob(name, read_value(os.environ.get(name, default)), 0, 0, as_word, f"{name}={{value}} ")

    def keys_for(self, turns: Turns) -> dict[str, Any]:
        """The config's keys that give the job with these knobs turned."""
        changed = {path: _rewritten(self._texts[path], path, turns) for path in dict.fromkeys(k.file for k in turns)}
        keys: dict[str, Any] = {"command": changed.pop("")} if "" in changed else {}
        if keys and os.path.realpath(self._folder) != os.getcwd():  # a command that `--set` gives runs here
            keys["folder"] = self._folder
        if changed:
            texts = {**self._patched, **changed}
            keys["patch"] = diff_of(
                {path: (read_text(os.path.join(self._folder, path)), texts[path]) for path in texts}
            )
        return keys

    def named(self, pattern: str) -> list[Knob]:
        return [knob for knob in self.knobs if re.search(pattern, knob.key)]

    def new(self, key: str, anchors: str) -> Sequence[Knob]:
        """Knobs that add the setting `key` to each text that lacks it, beside one whose name matches `anchors`."""
        taken = {knob.file for knob in self.knobs if knob.key == key}
        found = (knob.beside(key) for knob in self.named(anchors) if knob.file not in taken)
        return list({knob.file: knob for knob in reversed(list(found)) if knob}.values())[::-1]


def _rewritten(text: str, path: str, turns: Turns) -> str:
    own = [(knob, value) for knob, value in turns.items() if knob.file == path]
    for knob, value in sorted(own, key=lambda turn: (turn[0].start, turn[0].end))[::-1]:
        text = text[: knob.start] + knob.written(value) + text[knob.end :]
    return text
