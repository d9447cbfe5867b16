"""Works out from its first lines how a delimited file is laid out."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from oomcheck.data.readers.audio import is_audio
from oomcheck.data.readers.length_file import LengthFile
from oomcheck.data.readers.names import locate
from oomcheck.data.readers.numbers import is_number
from oomcheck.errors import InputError

WHOLE_LINE, SPACES = "\n", " "
_DELIMITERS = ("\t", ";", ",", "|", SPACES, WHOLE_LINE)
_MOST_TITLE_LINES, _COMPARED_LINES = 50, 20
_LONGEST_SNIFFED = 100_000
_COLUMN_NAME = re.compile(r"[^\W\d]+([ .-][^\W\d]+){0,2}( ?[(\[]\w+[)\]])?")
_LONGEST_NAME = 64

Rows = list[list[str]]


class FileLayout(NamedTuple):
    delimiter: str
    names: list[str]
    """Without a header, `0`, `1` and so on."""
    start: int
    """The number of the given lines that come before the first row."""
    headed: bool
    row_names: bool = False
    """Whether each row starts with a name for which the header has no cell."""


def split(line: str, delimiter: str, *, quoting: bool | None = None) -> list[str]:
    """One line's cells. A quote that does not close is taken as text, and with `quoting=False` any quote is."""
    if delimiter == WHOLE_LINE:
        return [line]
    if '"' in line and quoting is not False:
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


def is_spaced(lines: Sequence[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter, and so belongs to it and not to the next cell."""
    # Some writers leave the space out before a quoted cell, so that strict readers still see the quote.
    cells = [cell for line in lines for cell in re.sub(r'"[^"]*"', " ", line).split(delimiter)[1:] if cell]
    return (
        delimiter != SPACES
        and bool(cells)
        and all(cell.startswith(" ") for cell in cells)
        and any(map(str.strip, cells))
    )


def find_layout(source: LengthFile, lines: Sequence[str]) -> FileLayout:
    """The layout that `data.delimiter` and `data.header` give, with the rest worked out from the lines."""
    lines = [line[:_LONGEST_SNIFFED] for line in lines[: _MOST_TITLE_LINES + _COMPARED_LINES]]
    delimiters = [source.data.delimiter] if source.data.delimiter else _DELIMITERS
    tables = {mark: [split(line, mark, quoting=source.data.quoting) for line in lines] for mark in delimiters}
    named = None if source.data.header is False else _by_names(source, lines, tables)
    return named or _by_shape(source, lines, tables)


def _by_names(source: LengthFile, lines: list[str], tables: dict[str, Rows]) -> FileLayout | None:
    """The layout whose header is the first line that names the wanted columns and is as wide as the lines below.

    None if no line names them.
    """
    found = []
    for rank, (delimiter, rows) in enumerate(tables.items()):
        for at, row in enumerate(rows[:_MOST_TITLE_LINES]):
            names = _trimmed(row)
            if all(map(is_number, names)) or (len(tables) > 1 and (len(row) == 1) != (delimiter == WHOLE_LINE)):
                continue
            if not (source.wanted and all(locate(source, names, index) for index in range(len(source.wanted)))):
                continue
            if _by_place(source, len(names)) and not (at == 0 and _numbers_are_names(source, delimiter, names)):
                continue
            below = rows[at + 1 : at + 1 + _COMPARED_LINES]
            if row_names := _has_row_names(delimiter, lines[at:], len(row), below):
                names = ["", *names]
            fitting = sum(len(_trimmed(cells)) <= len(names) <= len(cells) for cells in below)
            no_number = delimiter == WHOLE_LINE and not any(is_number(cells[0]) for cells in below[:1])
            poor = fitting * 2 < len(below) or no_number
            found.append((poor, delimiter == SPACES, at, rank, FileLayout(delimiter, names, at + 1, True, row_names)))
            if not poor:
                break
    if not found:
        return None
    layout = min(found)[-1]
    return _with_one_name(layout, lines, tables) if layout.delimiter == WHOLE_LINE else layout


def _with_one_name(layout: FileLayout, lines: list[str], tables: dict[str, Rows]) -> FileLayout:
    """The layout with a delimiter and row names, if the file is R's table of one column.

    Such a header has no delimiter, so only the rows show it.
    """
    for delimiter, rows in tables.items():
        below = rows[layout.start : layout.start + _COMPARED_LINES]
        if _has_row_names(delimiter, lines[layout.start - 1 :], 1, below):
            return layout._replace(delimiter=delimiter, names=["", *layout.names], row_names=True)
    return layout


def _has_row_names(delimiter: str, lines: list[str], width: int, below: Rows) -> bool:
    """Whether the rows start with a name that the header, `lines[0]`, leaves out, as R's `write.table` has it."""
    labels = [row[0].strip() for row in below]
    if not below or len(set(labels)) < len(labels) or any(len(row) != width + 1 for row in below):
        return False
    if max(len(_trimmed(row)) for row in below) <= len(
        _trimmed(split(lines[0], delimiter))
    ):  # a delimiter ends each row
        return False
    if all(line.lstrip().startswith('"') for line in lines[: len(below) + 1]):
        return True
    # `1,5,855` may also be an id and a number with a decimal comma, and `1 234` a number with a space in it.
    pairs = (pair for row in below for pair in itertools.pairwise(row if width == 1 else row[1:]))
    if delimiter in (",", SPACES) and any(left.isdecimal() and right.isdecimal() for left, right in pairs):
        return False
    return all(map(str.isdecimal, labels))


def _by_place(source: LengthFile, width: int) -> bool:
    """Whether the dims can mean their columns by number."""
    columns = [wanted.column for wanted in source.wanted]
    return bool(columns) and all(column.isdecimal() and len(column) < 9 and int(column) < width for column in columns)


def _numbers_are_names(source: LengthFile, delimiter: str, first: list[str]) -> bool:
    """Whether the first row is a header such as pandas' `,0,1`, and not a row that happens to hold those numbers."""
    if source.data.header or not first[0]:
        return True
    if delimiter != SPACES and len(first) > 2 and first[1:] == [str(place) for place in range(len(first) - 1)]:
        raise _header_unknown(source)
    return False


def _by_shape(source: LengthFile, lines: list[str], tables: dict[str, Rows]) -> FileLayout:
    """The layout of a file in which no line names the wanted columns, from what its rows look like."""
    delimiter, width = _delimiter_and_width(source, lines, tables)
    rows, header = tables.get(delimiter) or [[line] for line in lines], source.data.header
    numbered = FileLayout(delimiter, [str(place) for place in range(width)], _title_lines(lines, rows), False)
    filled = (at for at, row in enumerate(rows) if len(row) == width and _is_filled(row))
    at = next((at for at in filled if at >= numbered.start), 0)
    headed = FileLayout(delimiter, _trimmed(rows[at]), at + 1, True)
    if header is not None:
        return (numbered._replace(start=at + 1) if _by_place(source, width) else headed) if header else numbered
    if any(_has_value(row) for row in rows[: at + 1] if len(row) == width):
        return numbered
    if any(map(_has_value, rows[at + 1 : at + 2])):
        # Numbers start in the second row. But a text may be a number too, so the first must look like names.
        if not _by_place(source, width) or _looks_like_names(rows[at]):
            return headed
    elif _by_place(source, width):
        if width > 1 and _looks_like_names(rows[at]):
            raise _header_unknown(source)
    elif all(len(cell) <= _LONGEST_NAME for cell in rows[at]) and not _same_id_form(rows[at : at + 2]):
        return headed
    return numbered


def _delimiter_and_width(source: LengthFile, lines: list[str], tables: dict[str, Rows]) -> tuple[str, int]:
    """The delimiter that gives the most lines one width, and that width.

    A comma or a semicolon in a sentence is no delimiter.
    """
    found = []
    for delimiter, rows in tables.items():
        bare = [split(line, delimiter, quoting=False) for line in lines]
        width = Counter(map(len, rows[::-1])).most_common(1)[0][0]
        count = sum(width in (len(cells), len(parts)) for cells, parts in zip(rows, bare, strict=True))
        if len(tables) == 1:
            return delimiter, width
        if width > 1 and count * 2 > len(rows):
            in_prose = delimiter in ",;" and is_spaced(lines, delimiter)
            after_path = is_audio(rows[-1][0])
            found.append(((delimiter == SPACES, -count, not after_path, in_prose), delimiter, width))
    if not found:
        return WHOLE_LINE, 1
    best = [(delimiter, width) for rank, delimiter, width in found if rank == min(found)[0]]
    # Beside a tab anything is text, and beside a semicolon a comma is a decimal one. A bar says no such thing.
    first, last = best[0][0], best[-1][0]
    if first in ",;" and last == "|" and _by_place(source, max(width for _, width in best)):
        remedy = f'Set `{source.key}.delimiter` to "{first}" or "|".'
        raise source.error(f'both "{first}" and "|" may separate its cells', remedy)
    return best[0]


def _title_lines(lines: list[str], rows: Rows) -> int:
    """How many lines at the top are Excel's `sep=;`, or words with only empty cells beside them."""

    def is_title(line: str, row: list[str]) -> bool:
        alone = len(row) > 1 and len(_trimmed(row)) == 1
        return re.fullmatch(r"sep=.\s*", line) is not None or (alone and not _has_value(row))

    return next((at for at, pair in enumerate(zip(lines, rows, strict=True)) if not is_title(*pair)), 0)


def _has_value(row: list[str]) -> bool:
    return any(is_number(cell) or is_audio(cell) for cell in row)


def _is_filled(row: list[str]) -> bool:
    return sum(map(bool, _trimmed(row))) > len(row) // 2


def _looks_like_names(row: list[str]) -> bool:
    names = [name for name in _trimmed(row) if name]
    return len(set(names)) == len(names) and all(_COLUMN_NAME.fullmatch(name[: _LONGEST_NAME + 1]) for name in names)


def _same_id_form(rows: Rows) -> bool:
    """Whether the rows start with ids such as `LJ001-0001` and `LJ001-0002`."""
    forms = {re.sub(r"\d+", "0", row[0]) for row in rows}
    return len(forms) == 1 and "0" in forms.pop()


def _header_unknown(source: LengthFile) -> InputError:
    remedy = f"Set `{source.key}.header` to true if it names the columns, or to false if it is a sample."
    return source.error("the first row may be a header or a sample", remedy)


def _trimmed(row: Sequence[str]) -> list[str]:
    cells = [cell.strip().strip("\"'").strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
