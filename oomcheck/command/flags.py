"""Reads a launcher's flags without importing the launcher."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from oomcheck.command.command import bad_command


@dataclass(frozen=True)
class Flags:
    """A launcher's flags as written (`words`) and by name (`values`), and the script's line that follows (`rest`)."""

    words: tuple[str, ...]
    values: dict[str, str]
    rest: tuple[str, ...]


def flag_name(word: str) -> str:
    """`nproc_per_node` for `--nproc-per-node=8`."""
    return word.lstrip("-").partition("=")[0].replace("-", "_")


def read_flags(
    launcher: str, words: Sequence[str], switches: Collection[str], shortened: Collection[str] = ()
) -> Flags:
    """Reads up to the first word that is no flag. Each flag takes a value, except the `switches`.

    Those that may be `shortened` are known by any start that only one of them has, as in argparse.
    """
    values, position = {}, 0
    while position < len(words) and (word := words[position]).startswith("-"):
        position += 1
        if word == "--":
            break
        if "=" in word or flag_name(word) in switches:
            values[flag_name(word)] = word.partition("=")[2]
        elif position < len(words) and not words[position].startswith("--"):
            values[flag_name(word)] = words[position]
            position += 1
        else:  # A switch of a later version, or a mistake that the launcher would name.
            values[flag_name(word)] = ""
    if position == len(words):
        raise bad_command(f"`{launcher}` is given no script.", "Name the script after the launcher's flags.")
    for start in [name for name in values if len(name) > 1]:
        if len(names := [name for name in shortened if name.startswith(start)]) == 1:
            values[names[0]] = values.pop(start)
    script, *arguments = words[position:]
    if arguments[:1] == ["--"] and "--" not in words[:position]:  # argparse takes it together with the script's name
        del arguments[0]
    return Flags(tuple(word for word in words[:position] if word != "--"), values, (script, *arguments))


def count(name: str, value: object) -> int:
    """The value of a flag that counts processes or machines."""
    if not str(value).isdecimal() or int(str(value)) < 1:
        raise bad_command(f"`{name}` is `{value}`, which is not a count.", "Give a whole number, 1 or more.")
    return int(str(value))
