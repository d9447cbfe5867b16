"""Writes a unified diff, and applies one. `patch -p1` reads what is written."""

import difflib
import os
import re
from collections.abc import Mapping

from oomcheck.errors import InputError

_NO_NEWLINE = "\n\\ No newline at end of file\n"
_FILE = re.compile(r"^--- .*\n\+\+\+ [^/\n]*/([^\t\n]+).*\n(?=@@ )", re.MULTILINE)
_HUNK = re.compile(r"^@@ -(\d+).*\n", re.MULTILINE)


def read_text(path: str) -> str:
    """A file's text, with every byte and line end kept."""
    with open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
        return file.read()


def _lines(text: str) -> list[str]:
    return re.findall(r".*\n|.+", text)


def diff_of(changes: Mapping[str, tuple[str, str]]) -> str:
    """A unified diff. `changes` has the old and the new text of each file, by its path from the working folder."""
    lines = (
        line
        for path, (old, new) in changes.items()
        # A tab ends a name that has spaces in it.
        for end in ["\t" if " " in path else ""]
        for line in difflib.unified_diff(_lines(old), _lines(new), f"a/{path}{end}", f"b/{path}{end}")
    )
    return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)


def patched(diff: str, folder: str = ".") -> dict[str, str]:
    """The new text of each file that the diff names. Raises InputError unless it applies exactly."""
    parts, texts = _FILE.split(diff)[1:], {}
    if not parts:
        raise InputError("this is not a unified diff", "Give the output of `git diff` or `diff -u a/ b/`.", key="patch")
    for path, body in zip(parts[::2], parts[1::2], strict=True):
        try:
            lines = _lines(read_text(os.path.join(folder, path)))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}", "Correct the diff.", key="patch") from None
        hunks = _HUNK.split(body)[1:]
        for start, hunk in reversed(list(zip(hunks[::2], hunks[1::2], strict=True))):
            marked = [
                (mark, text if cut else text + end)
                for mark, text, end, cut in re.findall(r"^([ +-])(.*)(\n)(\\.*\n)?", hunk, re.M)
            ]
            old, at = [text for mark, text in marked if mark != "+"], max(int(start) - 1, 0)
            if lines[at : at + len(old)] != old:
                raise InputError(f"it does not apply to {path} at line {start}", "Make the diff anew.", key="patch")
            lines[at : at + len(old)] = [text for mark, text in marked if mark != "-"]
        texts[path] = "".join(lines)
    return texts


def apply_patch(diff: str) -> None:
    """Writes the patched files. Call it only under a guard, which keeps the real files as they are."""
    for path, text in patched(diff).items():
        with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.write(text)
