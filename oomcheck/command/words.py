"""Splits a command as a shell would, and refuses what only a shell could run."""

import os
import re
from collections.abc import Sequence

from oomcheck.command.command import bad_command

_PLACEHOLDER = "{batch_size}"
_ONE_COMMAND = "Give only the Python command, such as `python train.py --lr 3e-4`."
_PIECE = re.compile(
    r"""(?P<joined>\\\n) | (?P<space>\s+) | '(?P<single>[^']*)' | "(?P<double>(?:\\.|[^"\\])*)" | \\(?P<escaped>.)
    | (?P<operator>[|&;<>`]+|\$\(|[()]) | (?P<variable>\$\w+|\$\{[^}]*\}) | (?P<plain>[^'"])""",
    re.VERBOSE | re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(r"""\\([$`"\\\n]) | (\$\w+|\$\{[^}]*\}) | (`|\$\()""", re.VERBOSE)
_OPERATORS = {"|": "a pipe", "|&": "a pipe", "`": "a command substitution", "$(": "a command substitution"}


def command_words(command: str | Sequence[str], batch_size: int | None) -> list[str]:
    """The words of a command, with `{batch_size}` filled in."""
    words = _split(command) if isinstance(command, str) else _listed(command)
    if batch_size is None and any(_PLACEHOLDER in word for word in words):
        raise bad_command(
            f"The command has `{_PLACEHOLDER}`, but no batch size is set.", "Set `batch_size`, or pass `-b`."
        )
    return [word.replace(_PLACEHOLDER, str(batch_size)) for word in words]


def _listed(command: Sequence[str]) -> list[str]:
    words = [str(word) for word in command]
    for before, word in zip(["", *words], words, strict=False):
        if word in ("|", "&&", "||", ">", ">>") and not before.startswith("-"):  # After a flag it may be a value.
            raise _needs_shell(word)
    return words


def _split(text: str) -> list[str]:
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
            raise _needs_shell(piece)
        if kind == "joined":
            continue
        if kind == "space":
            if words and "\n" in piece and not text.startswith(("-", "#"), position):
                raise bad_command("The command has several lines.", f"End each but the last with `\\`. {_ONE_COMMAND}")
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
        raise _needs_shell(substitution)
    return _value(variable) if variable else escaped.strip("\n")


def _value(variable: str) -> str:
    name, has_default, default = variable[1:].strip("{}").partition(":-")
    if has_default:
        return os.environ.get(name) or default
    if name not in os.environ:
        remedy = "Set it or write its value. If it is meant for the script, put it in single quotes."
        raise bad_command(f"The command uses `{variable}`, which is not set.", remedy)
    return os.environ[name]


def _needs_shell(operator: str) -> Exception:
    what = _OPERATORS.get(operator, "a redirection" if set(operator) & set("<>") else "shell syntax")
    return bad_command(f"The command has {what} (`{operator}`), and oomcheck runs no shell.", _ONE_COMMAND)
