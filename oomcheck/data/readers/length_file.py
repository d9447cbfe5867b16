"""What a reader is asked for, and what it gives back."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomcheck.config.settings import DataSettings
from oomcheck.errors import InputError
from oomcheck.guesses import Guess, doubt

CHUNK_ROWS = 256
NEVER_SKIPPED = "Mend or remove the row. A bad row is never skipped, since it could be the longest."


class Wanted(NamedTuple):
    """A column that a dim asks for."""

    column: str
    key: str
    """The dim's dotted key in the config."""
    measure: str | None = None
    tokenizer: str | None = None
    alternative: bool = False
    """Whether it is one of the dim's `longest_of`."""
    adds: bool = False
    """Whether the dim has an `add`, which may stand for what cannot be measured."""

    @property
    def is_text(self) -> bool:
        return self.tokenizer is not None or self.measure in ("characters", "words")


class Chunk(NamedTuple):
    lines: Sequence[int]
    """Each row's line in the file. Empty if the file has no lines."""
    ids: Sequence[str]
    """"" for a row without one."""
    cells: Sequence[Any]
    """For each wanted column, its cells as the file has them, or an array of numbers that need no measuring."""


@dataclass
class LengthFile:
    """A file that is being read: what is asked of it, and what was learnt on the way."""

    path: str
    wanted: Sequence[Wanted]
    data: DataSettings
    key: str
    """The config section that names the file."""
    notes: list[str] = field(default_factory=list)
    """A sentence for each thing that was assumed."""
    doubts: list[Guess] = field(default_factory=list)
    """A sentence for each thing that may make the lengths too short."""
    filled_columns: set[str] = field(default_factory=set)
    """The columns that were seen to hold something, wanted or not."""
    rows_read: int = 0
    """The rows before the present chunk."""
    divisors: dict[int, float] = field(default_factory=dict)
    """By wanted column: what its numbers are divided by, as milliseconds are to give `duration`."""
    decimals: dict[int, str | None] = field(default_factory=dict)
    """By wanted column: its decimal mark, where the file shows it."""

    def error(self, problem: str, remedy: str, line: int | None = None) -> InputError:
        return InputError(problem, remedy, file=self.path, line=line)

    def cell_error(self, error: InputError, wanted: Wanted, chunk: Chunk, row: int) -> InputError:
        """Gives a place to an error whose problem reads on from the column's name, as "is missing" does."""
        place = "" if chunk.lines else f"row {self.rows_read + row + 1}: "
        problem = f"{place}`{wanted.column}` {error.problem}"
        return self.error(problem, error.remedy, chunk.lines[row] if chunk.lines else None)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def doubt(self, what: str, remedy: str, key: str) -> None:
        if (guess := doubt(what, remedy, key=key)) not in self.doubts:
            self.doubts.append(guess)


def shown(cell: Any) -> str:
    """A cell, short enough for a message."""
    text = repr(cell) if isinstance(cell, str) else str(cell)
    return text if len(text) <= 40 else f"{text[:37]}..."


def chunked(rows: Iterable[Sequence[Any]]) -> Iterator[Chunk]:
    """Groups rows into chunks. Each row is a line number, an id and the wanted cells."""
    rows = iter(rows)
    while block := list(itertools.islice(rows, CHUNK_ROWS)):
        lines, ids, *cells = zip(*block, strict=True)
        yield Chunk(lines, ids, cells)
