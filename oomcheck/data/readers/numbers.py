"""Numbers as spreadsheets write them: with decimal commas, thousands separators and quotes."""

import re
from collections.abc import Iterable, Sequence

from oomcheck.errors import InputError

_SPACED = re.compile(r"(?<=\d)[ '’\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN_WITH = {
    decimal: re.compile(
        rf"[-+]?(?=[.,]?\d)(\d*|[1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}})(\{decimal}\d*)?([eE][-+]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}
_LONGEST = 400


def parse_number(text: str, decimal: str | None = None) -> float | None:
    """The number in `text`, or None. `decimal` is the file's decimal mark, which settles what `1,234` means."""
    text = _bare(text)
    marks = _possible_marks(text)
    if not marks:
        return None
    if len(marks) > 1 and "," in text and decimal is None:
        remedy = "Write the column without thousands separators, and with a point for decimals."
        raise InputError(f"is {text}, which may mean {text.replace(',', '.')} or {text.replace(',', '')}", remedy)
    mark = decimal if decimal in marks else marks[0]
    return float(text.replace("," if mark == "." else ".", "").replace(",", "."))


def is_number(text: str) -> bool:
    return bool(_possible_marks(_bare(text)))


def decimal_mark(column: Sequence[str], others: Iterable[str] = (), semicolons: bool = False) -> str | None:
    """A column's decimal mark, or None if it cannot be told.

    It is taken from the column's first cells and, if they leave it open, from those of the file's other columns.
    """
    cells = [_bare(cell) for cell in column]
    if shown := _shown_marks(cells):
        return shown.pop() if len(shown) == 1 else None
    separators = {cell[-4] for cell in cells if _AMBIGUOUS.fullmatch(cell)}
    if len(separators) != 1:
        return None
    separator = separators.pop()
    # 987 beside 1,234: a column with three decimals would have said 987,000.
    if (separator == "," or semicolons) and any(cell.isdecimal() and len(cell) == 3 for cell in cells):
        return "." if separator == "," else ","
    if (separator == "," or semicolons) and len(shown := _shown_marks(map(_bare, others))) == 1:
        return shown.pop()
    return "," if semicolons and separator == "," else None


def _shown_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks of the cells that can be read in only one way."""
    return {marks[0] for marks in map(_possible_marks, cells) if len(marks) == 1}


def _possible_marks(text: str) -> list[str]:
    return [mark for mark, pattern in _WRITTEN_WITH.items() if len(text) <= _LONGEST and pattern.fullmatch(text)]


def _bare(text: str) -> str:
    text = text.strip().removeprefix("=").strip("\"'").strip().replace("\N{MINUS SIGN}", "-")
    return _SPACED.sub("", text) if len(text) <= _LONGEST else text
