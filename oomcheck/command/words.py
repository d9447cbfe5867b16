"""Splits a plain command as a shell would, so that it needs none. Any other is handed to `bash`."""

import os
import re
import shlex
from collections.abc import Sequence

from oomcheck.command.command import bad_command

_PLACEHOLDER = "{batch_size}"
_PIECE = re.compile(
    r"""(?P<joined>\\\n) | (?P<space>\s+) | '(?P<single>[^']*)' | "(?P<double>(?:\\.|[^"\\])*)" | \\(?P<escaped>.)
    | (?P<operator>[|&;<>`]+|\$\(|[()]) | (?P<variable>\$\w+|\$\{[^}]*\}) | (?P<plain>[^'"])""",
    re.VERBOSE | re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(r"""\\([$`"\\\n]) | (\$\w+|\$\{[^}]*\}) | (`|\$\()""", re.VERBOSE)
_OPERATORS = ("|", "&&", "||", ">", ">>")


class _NeedsShell(Exception):
    pass


def command_words(command: str | Sequence[str], batch_size: int | None) -> list[str]:
    """The words of a command, with `{batch_size}` filled in."""
    text = filled(command if isinstance(command, str) else _joined(command), batch_size)
    try:
        return _split(text)
    except _NeedsShell:
        return ["bash", "-c", text]


def command_text(command: str | Sequence[str]) -> str:
    """The command as it can be pasted into a shell, once any `{batch_size}` is `filled` in."""
    text = command.strip() if isinstance(command, str) else _joined(command)
    try:
        return _joined(_split(text)) if "\n" in text or "#" in text else text
    except _NeedsShell:
        return text


def filled(text: str, batch_size: int | None) -> str:
    if batch_size is None and _PLACEHOLDER in text:
        raise bad_command(
            f"The command has `{_PLACEHOLDER}`, but no batch size is set.", "Set `batch_size`, or pass `-b`."
        )
    return text.replace(_PLACEHOLDER, str(batch_size))


def _joined(words: Sequence[str]) -> str:
    """Quotes and joins words for a shell.

    The name of a variable that is set stays bare. So does an operator, except after a flag, whose value it may be.
    """

    def quoted(before: str, word: str) -> str:
        if assignment := re.fullmatch(r"(\w+=)(.+)", word, re.DOTALL):
            return assignment[1] + shlex.quote(assignment[2])
        is_bare = word in _OPERATORS and not before.startswith("-")
        return word if is_bare or word == _PLACEHOLDER else shlex.quote(word)

    return " ".join(map(quoted, ["", *words], words))


def _split(text: str) -> list[str]:
    """The words of a command, with its variables expanded. Raises `_NeedsShell` unless it is one plain command."""
    text = text.strip()
    words: list[str] = []
    in_word, position = False, 0
    while position < len(text):
        if not (match := _PIECE.match(text, position)):
            raise bad_command(
                f"The quote {text[position]} is never closed.", "Close it, or give the command as a list."
            )
        kind, position = match.lastgroup or "", match.end()
        piece = match[kind]
        if kind == "operator":
            raise _NeedsShell
        if kind == "joined":
            continue
        if kind == "space":
            if words and "\n" in piece and not text.startswith(("-", "#"), position):
                raise _NeedsShell
            in_word = False
        elif kind == "plain" and piece == "#" and not in_word:
            position = (text + "\n").index("\n", position)
        elif kind == "variable":  # Unquoted, its value is split into words.
            for part in re.findall(r"\s+|\S+", _value(piece)):
                if not part.isspace():
                    words.append((words.pop() if in_word else "") + part)
                in_word = not part.isspace()
        else:
            start = words.pop() if in_word else ""
            if kind == "double":
                piece = _IN_DOUBLE_QUOTES.sub(_expand_quoted, piece)
            elif (
                kind == "plain" and piece == "~" and re.fullmatch(r"(\w+=)?", start) and text.startswith("/", position)
            ):
                piece = os.path.expanduser(piece)
            words.append(start + piece)
            in_word = True
    return words


def _expand_quoted(match: re.Match[str]) -> str:
    escaped, variable, substitution = match.groups()
    if substitution:
        raise _NeedsShell
    return _value(variable) if variable else escaped.strip("\n")


def _value(variable: str) -> str:
    name, has_default, default = variable[1:].strip("{}").partition(":-")
    if has_default:
        return os.environ.get(name) or default
    if name not in os.environ:
        remedy = "Set it or write its value. If it is meant for the script, put it in single quotes."
        raise bad_command(f"The command uses `{variable}`, which is not set.", remedy)
    return os.environ[name]
