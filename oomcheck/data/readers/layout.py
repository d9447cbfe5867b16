"""Works out from its first lines how a delimited file is laid out."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from oomcheck.data.readers.audio import is_audio
from oomcheck.data.readers.names import locate
from oomcheck.data.readers.numbers import is_number
from oomcheck.data.readers.source import Source

WHOLE_LINE, SPACES = "\n", " "
_DELIMITERS = ("\t", ";", ",", "|", SPACES, WHOLE_LINE)
_MOST_TITLE_LINES, _COMPARED_LINES = 50, 20
_LONGEST_SNIFFED = 100_000


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    """Without a header, `0`, `1` and so on."""
    start: int
    """The number of the given lines that come before the first row."""
    headed: bool


def split(line: str, delimiter: str) -> list[str]:
    """One line's cells. A quote that does not close is taken as text."""
    if delimiter == WHOLE_LINE:
        return [line]
    if '"' in line:
        try:
            text = line.strip() if delimiter == SPACES else line
            return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            pass
    return line.split(None if delimiter == SPACES else delimiter)


def is_blank(line: str) -> bool:
    return not line.strip(' \t,;|"\N{NO-BREAK SPACE}')


def is_summary(label: str) -> bool:
    return bool(re.fullmatch(r"((grand |sub)?totals?|sum|average|mean) ?:?", label.strip(), re.IGNORECASE))


def find_layout(source: Source, lines: Sequence[str]) -> Layout:
    """The header is the first line that names the wanted columns and is as wide as the lines below it."""
    lines = [line[:_LONGEST_SNIFFED] for line in lines[: _MOST_TITLE_LINES + _COMPARED_LINES]]
    tables = {delimiter: [split(line, delimiter) for line in lines] for delimiter in _DELIMITERS}
    found = []
    for rank, (delimiter, rows) in enumerate(tables.items()):
        for at, row in enumerate(rows[:_MOST_TITLE_LINES]):
            names = _trimmed(row)
            if all(map(is_number, names)) or (len(row) == 1) != (delimiter == WHOLE_LINE):
                continue
            if source.wanted and all(locate(source, names, index) for index in range(len(source.wanted))):
                below = rows[at + 1 : at + 1 + _COMPARED_LINES]
                fitting = sum(len(_trimmed(cells)) <= len(names) <= len(cells) for cells in below)
                poor = fitting * 2 < len(below) or (
                    delimiter == WHOLE_LINE and not any(is_number(c[0]) for c in below[:1])
                )
                found.append((poor, delimiter == SPACES, at, rank, Layout(delimiter, names, at + 1, True)))
                if not poor:
                    break
    return min(found)[-1] if found else _by_shape(tables)


def _by_shape(tables: dict[str, list[list[str]]]) -> Layout:
    """The first delimiter that gives most lines the same width, and the first line of that width."""
    delimiter, width = WHOLE_LINE, 1
    for candidate, rows in tables.items():
        common, count = Counter(map(len, rows[::-1])).most_common(1)[0]
        if common > 1 and count * 2 > len(rows):
            delimiter, width = candidate, common
            break
    rows = tables[delimiter]
    if delimiter == WHOLE_LINE and len(rows) > 1 and not is_number(rows[0][0]) and is_number(rows[1][0]):
        return Layout(delimiter, _trimmed(rows[0]), 1, True)
    for at, row in enumerate(rows):
        if any(is_number(cell) or is_audio(cell) for cell in row) and len(row) == width:
            break
        if len(row) == width and sum(map(bool, _trimmed(row))) > width // 2:
            return Layout(delimiter, _trimmed(row), at + 1, True)
    return Layout(delimiter, [str(place) for place in range(width)], 0, False)


def _trimmed(row: Sequence[str]) -> list[str]:
    cells = [cell.strip().strip("\"'").strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
