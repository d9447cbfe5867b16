"""Paths and references in a config, made absolute and checked."""

import glob
import os
import re
from pathlib import Path

from oomcheck.errors import InputError
from oomcheck.suggest import suggest

_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*")
_SHARD_RANGE = re.compile(r"(?:\{|_OP_)(\d{1,9})\.\.(\d{1,9})(?:\}|_CL_)")
_MAX_SHARDS = 100_000


def nearest_path(text: str, folder: Path) -> Path:
    """The absolute path that `text` names from `folder`, with `..` resolved as the system would."""
    if "\0" in text or not text.strip():
        raise InputError(f"{text!r} is not a path", "Give the path of a file.")
    path = folder / os.path.expanduser(text)
    return Path(os.path.realpath(path.parent)) / path.name if path.name != ".." else Path(os.path.realpath(path))


def missing_file(path: Path) -> str:
    """The remedy for a path that does not exist."""
    try:
        near = suggest(path.name, sorted(os.listdir(path.parent))[:2000])
    except (OSError, ValueError):
        near = ""
    return near if near.startswith("Did") else "Check the path. In a config, it is relative to that file."


def existing_file(text: str, folder: Path) -> str:
    path = nearest_path(text, folder)
    if not os.path.isfile(path):
        raise InputError(f"there is no file {path}", missing_file(path))
    return str(path)


def existing_folder(text: str, folder: Path) -> str:
    path = nearest_path(text, folder)
    if not os.path.isdir(path):
        raise InputError(f"there is no folder {path}", missing_file(path))
    return str(path)


def reference(text: str, folder: Path) -> str:
    """`file.py:name` with an absolute file, or `package.module:name` as it is."""
    where, _, name = (part.strip() for part in text.rpartition(":"))
    if not _DOTTED_NAME.fullmatch(name) or not (where.endswith(".py") or _DOTTED_NAME.fullmatch(where)):
        module, _, last = text.rpartition(".")
        guess = f" Did you mean `{module}:{last}`?" if _DOTTED_NAME.fullmatch(text) and module and last != "py" else ""
        raise InputError(f"{text!r} does not name Python code", f"Write file.py:name or package.module:name.{guess}")
    return f"{existing_file(where, folder) if where.endswith('.py') else where}:{name}"


def name_or_reference(text: str, folder: Path) -> str:
    return reference(text, folder) if ":" in text or text.endswith(".py") else text


def hub_id_or_folder(text: str, folder: Path) -> str:
    """The absolute path if `text` names a local folder or JSON file, and otherwise `text` itself, as a hub id."""
    path = nearest_path(text, folder)
    if os.path.isfile(path) and path.name == "config.json":
        return str(path.parent)
    if os.path.isdir(path) or (os.path.isfile(path) and path.suffix == ".json"):
        return str(path)
    if text.startswith((".", "/", "~")) or text.count("/") > 1:
        raise InputError(f"there is no folder {path}", missing_file(path))
    return text


def data_file(text: str, folder: Path) -> str:
    """The absolute form of a data file, folder or pattern, which must match something. A pattern stays a pattern."""
    path = str(nearest_path(text, folder))
    if not os.path.exists(path) and glob.has_magic(text):
        path = os.path.join(glob.escape(str(folder)), os.path.expanduser(text))
    expand_pattern(path)
    return path


def expand_pattern(pattern: str) -> list[str]:
    """The paths that a name, a glob or a shard range such as `{0..127}` stands for, with numbers in order."""
    if os.path.exists(pattern):
        return [pattern]
    if shards := _SHARD_RANGE.search(pattern):
        first, last = shards.groups()
        if not 0 <= int(last) - int(first) < _MAX_SHARDS:
            raise InputError(f"{shards[0]} is not a range of 1 to {_MAX_SHARDS:,} shards", "Write it as {0..127}.")
        head, tail = pattern[: shards.start()], pattern[shards.end() :]
        numbers = (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
        return [path for number in numbers for path in expand_pattern(head + number + tail)]
    if not glob.has_magic(pattern):
        raise InputError(f"there is no file {pattern}", missing_file(Path(pattern)))
    if matches := glob.glob(pattern, recursive=True):
        return sorted(matches, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path))
    raise InputError(f"no file matches {pattern}", "Check the pattern. In a config, it is relative to that file.")
