"""What a reader is asked for, and what it gives back."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomcheck.config.settings import DataSettings
from oomcheck.errors import InputError

CHUNK_ROWS = 256


class Wanted(NamedTuple):
    """A column that a dim asks for."""

    column: str
    key: str
    """The dim's dotted key in the config."""
    measure: str | None = None
    tokenizer: str | None = None


class Chunk(NamedTuple):
    lines: Sequence[int]
    """Each row's line in the file. Empty if the file has no lines."""
    ids: Sequence[str]
    """"" for a row without one."""
    cells: Sequence[Any]
    """For each wanted column, its cells as the file has them, or an array of numbers that need no measuring."""


@dataclass
class Source:
    path: str
    wanted: Sequence[Wanted]
    data: DataSettings
    key: str
    """The config section that names the file."""
    notes: list[str] = field(default_factory=list)
    """The reader adds a sentence for each thing that it assumes."""
    divisors: dict[int, float] = field(default_factory=dict)
    """By wanted column: what its numbers are divided by, as milliseconds are to give `duration`."""
    decimals: dict[int, str | None] = field(default_factory=dict)
    """By wanted column: its decimal mark, where the file shows it."""

    def error(self, problem: str, remedy: str, line: int | None = None) -> InputError:
        return InputError(problem, remedy, file=self.path, line=line)


def chunked(rows: Iterable[Sequence[Any]]) -> Iterator[Chunk]:
    """From rows of a line number, an id and the wanted cells."""
    rows = iter(rows)
    while block := list(itertools.islice(rows, CHUNK_ROWS)):
        lines, ids, *cells = zip(*block, strict=True)
        yield Chunk(lines, ids, cells)
