"""The knobs in a command line or a shell script."""

import re
from collections.abc import Iterator, Sequence

from oomcheck.trace.script import Flag
from oomcheck.workloads.command.knobs.knob import Gap, Knob, as_word, read_value

_VALUE = r"""(?P<quote>["']?)(?P<value>\w[\w-]*)(?P=quote)(?![^\s;&|)}"'])"""
_FLAG = re.compile(rf"(?<![^\s\"'(])(?P<name>--?[A-Za-z][\w.-]*)(?P<joint>=|[ \t]+){_VALUE}")
_ASSIGNMENT = re.compile(
    rf"""(?<![^\s"'(;])(?P<name>[+\w][\w.+]*)(?:=|[ \t]*[?:]=[ \t]*)(?:"?\$\{{\w+:?[-=])?{_VALUE}"""
)
_SIMPLE_COMMAND = re.compile(
    r"""(?:\\\r?\n|\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\([^)]*\)+|(?!\s\d?>|\s#)[^\r\n|&;<>()])*"""
)
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)


def knobs_in_shell(text: str) -> Iterator[Knob]:
    """The flags and then the assignments in a shell's text, each last first, since later ones win."""
    text = _COMMENT.sub(lambda comment: " " * len(comment[0]), text)
    for found in reversed(list(_FLAG.finditer(text))):
        joint = "=" if found["joint"] == "=" else " "
        yield _knob(found, Gap(end_of_command(text, found.start()), f" {{prefix}}{{name}}{joint}{{value}}"))
    for found in reversed(list(_ASSIGNMENT.finditer(text))):
        is_variable = found["name"].isupper()
        yield _knob(found, None if is_variable else Gap(found.end(), " {prefix}{name}={value}"))


def _knob(found: re.Match[str], gap: Gap | None) -> Knob:
    return Knob(found["name"], read_value(found["value"]), *found.span("value"), as_word, gap=gap)


def end_of_command(text: str, start: int) -> int:
    """Where a further word of the command that goes on at `start` belongs: before any pipe or redirection."""
    found = _SIMPLE_COMMAND.match(text, start)
    assert found
    return start + len(found[0].rstrip().removesuffix("\\").rstrip())


def absent_flags(text: str, start: int, flags: Sequence[Flag]) -> Iterator[Knob]:
    """Knobs for the flags that were left at their defaults. They are added to the command that goes on at `start`."""
    end = end_of_command(text, start)
    words = {word.partition("=")[0] for word in text[start:end].split()}
    for flag in flags:
        if words.isdisjoint(flag.spellings):
            form = f" {flag.option}" if flag.is_switch else f" {flag.option} {{value}}"
            yield Knob(flag.option, flag.value, end, end, as_word, form)
