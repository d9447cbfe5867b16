"""Splits the lines of a table that hold quotes, which may enclose cells or be part of the text.

A CSV writer quotes cells. LJSpeech, Tacotron's lists and Common Voice do not, so a sentence there may open a quote
that a later row closes. Read as CSV, the rows between would be lost in one cell.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence

from oomcheck.data.readers.audio import is_audio
from oomcheck.data.readers.layout import SPACES, WHOLE_LINE, FileLayout, is_blank, split
from oomcheck.data.readers.length_file import LengthFile
from oomcheck.data.readers.numbers import is_number
from oomcheck.errors import InputError

Line = tuple[int, str]
_SELDOM_QUOTED = "\t|"


class TableLines:
    """The numbered lines of a table. `cells` may use up further ones, for a cell that goes on over them."""

    def __init__(self, source: LengthFile, layout: FileLayout, lines: Iterator[Line], sample: Sequence[str]) -> None:
        self._source, self._lines = source, lines
        self._ahead: deque[Line] = deque()
        self._width, self._delimiter = len(layout.names), layout.delimiter
        self._csv_delimiter = "\x1f" if layout.delimiter == WHOLE_LINE else layout.delimiter
        # A reader is slow to make, so one serves all the rows that end on their own line. Any other empties the list.
        self._one_line: list[str] = []
        self._one_row = self._reader(iter(self._one_line.pop, None))
        self._is_csv = any(map(self._shows_csv, sample)) or self._quotes_a_column(sample)

    def __iter__(self) -> Iterator[Line]:
        for line in self._lines:
            yield line
            while self._ahead:
                yield self._ahead.popleft()

    def cells(self, number: int, line: str) -> list[str]:
        """The cells of the row that starts on this line."""
        quoting, bare = self._source.data.quoting, self._bare(line)
        if quoting is False:
            return bare
        cells, further = self._as_csv(line)
        if further is None:
            if cells is None and quoting:
                raise self._source.error("text follows a closing quote", self._remedy(), number)
            as_text = self._delimiter in _SELDOM_QUOTED and len(bare) == self._width and not quoting
            if cells is None or (as_text and len(cells) != self._width):
                return bare
            return bare if as_text and self._delimiter == "|" and not self._is_csv else cells
        if not quoting and self._is_text(number, bare, cells, further):
            return bare
        if cells is None:
            raise self._source.error("a quote opens here and does not close", self._remedy(), number)
        for _ in further:
            self._ahead.popleft()
        self._is_csv = True
        return cells

    def _is_text(self, number: int, bare: list[str], cells: list[str] | None, further: list[Line]) -> bool:
        """Whether a quote that is open at the end of its line is part of the text. Raises if that cannot be told."""
        if len(bare) < self._width:
            return False
        rows = [self._bare(text) for _, text in further if not is_blank(text)]
        alike = [len(row) == self._width and any(map(_alike, bare, row)) for row in rows]
        whole = [len(row) == self._width for row in (bare, *rows)]
        if cells is None or len(cells) < self._width or any(map(str.strip, cells[self._width :])):
            return all(whole[:2]) and (self._delimiter in _SELDOM_QUOTED or any(alike[:1]))
        if all(whole) and rows and all(alike) and self._delimiter in _SELDOM_QUOTED:
            return True
        if any(alike) or (all(whole) and not self._is_csv):
            raise self._ambiguous(number, further[-1][0])
        return False

    def _as_csv(self, line: str) -> tuple[list[str] | None, list[Line] | None]:
        """The cells, or None if it is not CSV; and the further lines that were read, or None if no quote is open."""
        self._one_line.append(text := (line.strip() if self._delimiter == SPACES else line) + "\n")
        try:
            return next(self._one_row), None
        except csv.Error:
            return None, None
        except IndexError:
            return self._over_lines(text)

    def _over_lines(self, first: str) -> tuple[list[str] | None, list[Line]]:
        """The cells of a row that goes on past its first line, or None if it is not CSV; and the further lines read."""
        further: list[Line] = []

        def texts() -> Iterator[str]:
            yield first
            while len(further) < len(self._ahead) or self._read_ahead():
                further.append(self._ahead[len(further)])
                yield further[-1][1] + "\n"

        try:
            return next(self._reader(texts())), further
        except csv.Error:
            return None, further

    def _reader(self, lines: Iterator[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._csv_delimiter, skipinitialspace=True, strict=True)

    def _read_ahead(self) -> bool:
        if line := next(self._lines, None):
            self._ahead.append(line)
        return line is not None

    def _bare(self, line: str) -> list[str]:
        return split(line, self._delimiter, quoting=False)

    def _shows_csv(self, line: str) -> bool:
        """Whether a cell of this line has quotes that only a CSV writer would have put there."""
        if '"' not in line:
            return False
        cells, bare = split(line, self._csv_delimiter), self._bare(line)
        if len(cells) != self._width or cells == bare:
            return False
        return len(bare) != self._width or '""' in line or self._delimiter != "|"

    def _quotes_a_column(self, sample: Sequence[str]) -> bool:
        """Whether every row has one of its cells in quotes, or most rows have their first."""
        if sum(line.startswith('"') and self._bare(line)[0].endswith('"') for line in sample) * 2 > len(sample):
            return True
        rows = map(self._bare, sample[1:] if len(sample) > 2 else sample)  # a header may have none
        return any(all(re.fullmatch(r' *".*" *', cell) for cell in column) for column in zip(*rows, strict=False))

    def _ambiguous(self, first: int, last: int) -> InputError:
        problem = f"a quote opens here and closes on line {last}, so these lines may be one row or several"
        return self._source.error(problem, self._remedy(), first)

    def _remedy(self) -> str:
        key = f"{self._source.key}.quoting"
        return f"Set `{key}: false` if quotes are part of the text, or `{key}: true` if they enclose cells, as in CSV."


def _alike(one: str, other: str) -> bool:
    """Whether two cells look like values of one column of numbers, paths or ids, as a piece of a text would not."""
    one, other = one.strip(), other.strip()
    if (is_number(one) and is_number(other)) or (is_audio(one) and is_audio(other)):
        return True
    if len(one.split()) != 1 or len(other.split()) != 1 or '"' in one + other:
        return False
    if any(map(str.isdigit, one)) and any(map(str.isdigit, other)):
        return len(one) == len(other) or re.sub(r"\d+", "0", one) == re.sub(r"\d+", "0", other)
    return False
