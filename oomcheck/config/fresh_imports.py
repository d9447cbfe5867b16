"""Keeps the user's modules up to date in a process that checks again and again, as a notebook does."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oomcheck.locations import is_users


def _content(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None


class FreshImports:
    def __init__(self) -> None:
        self._reference = ""
        self._sources: dict[str, tuple[str, bytes | None]] = {}

    @contextmanager
    def of(self, reference: str) -> Iterator[None]:
        """Notes the user's modules imported inside, and forgets them after an edit or a change of `reference`."""
        if reference != self._reference or any(_content(path) != text for path, text in self._sources.values()):
            for name in self._sources:
                sys.modules.pop(name, None)
            self._reference, self._sources = reference, {}
        before, no_bytecode = set(sys.modules), sys.dont_write_bytecode
        sys.dont_write_bytecode = True  # a .pyc file hides an edit of the same size within the same second
        try:
            yield
        finally:
            sys.dont_write_bytecode = no_bytecode
            for name in sys.modules.keys() - before:
                path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
                if isinstance(path, str) and path.endswith(".py") and Path(path).is_absolute() and is_users(path):
                    self._sources[name] = path, _content(path)
