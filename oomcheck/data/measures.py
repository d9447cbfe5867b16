"""Turns the cells of a dim's columns into numbers: by reading them, or by counting the items of lists."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oomcheck.data.conversations import turns_in
from oomcheck.data.readers.length_file import NEVER_SKIPPED, Chunk, LengthFile, Wanted, shown
from oomcheck.data.readers.numbers import parse_number
from oomcheck.data.texts import TextMeasure
from oomcheck.errors import InputError

_NUMBER_LIST = re.compile(r"\[[-+\d\s,.eE]*\]")
_MEASURE_TEXT = "Set `tokenizer`, or `measure: words`."


def measure_for(source: LengthFile, key: str) -> Callable[[Chunk], np.ndarray]:
    """A function that gives the values of the dim `key` in a chunk, and raises InputError at a cell with no length."""
    indices = [index for index, wanted in enumerate(source.wanted) if wanted.key == key]
    if source.wanted[indices[0]].is_text:
        return TextMeasure(source, indices)

    def measure(chunk: Chunk) -> np.ndarray:
        added, longest = np.zeros((2, len(chunk.ids)))
        for index in indices:
            values = _column_values(source, chunk, index) / source.divisors.get(index, 1)
            if source.wanted[index].alternative:
                np.maximum(longest, values, out=longest)
            else:
                added += values
        return np.asarray(added + longest)

    return measure


def _column_values(source: LengthFile, chunk: Chunk, index: int) -> np.ndarray:
    wanted, cells, decimal = source.wanted[index], chunk.cells[index], source.decimals.get(index)
    if (values := _plain_numbers(cells, wanted, decimal)) is not None:
        return values
    measured = []
    for row, cell in enumerate(cells):
        try:
            measured.append(_value(source, wanted, cell, decimal))
        except InputError as error:
            raise source.cell_error(error, wanted, chunk, row) from None
    return np.array(measured, float)


def _plain_numbers(cells: Sequence[Any] | np.ndarray, wanted: Wanted, decimal: str | None) -> np.ndarray | None:
    """The cells as numbers, read the quick way, or None if anything in them is unusual."""
    if isinstance(cells, np.ndarray):
        # A float32 of 12.3 is 12.30000019, which would round up to one frame more than 12.3 does.
        values = (cells.astype(str) if cells.dtype == np.float32 else cells).astype(float)
    elif wanted.measure or not set(map(type, cells)) <= {str, int, float}:
        return None
    else:
        try:
            if decimal == ",":
                # A point would separate thousands, and is left for the careful way.
                cells = [cell.replace(".", "?").replace(",", ".") for cell in cells]
            values = np.fromiter(map(float, cells), float, len(cells))
        except (ValueError, OverflowError):
            return None
    return values if (np.isfinite(values) & (values >= 0)).all() else None


def _value(source: LengthFile, wanted: Wanted, cell: Any, decimal: str | None) -> float:
    """The length that one cell gives: its number, or the count of its items."""
    if cell is None:
        raise InputError("is missing", NEVER_SKIPPED)
    while isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], list):
        cell = cell[0]  # a batch of one, as a tokenizer's `return_tensors` gives, or a single channel
    if isinstance(cell, list) and not (cell and isinstance(cell[0], str | dict)):
        return len(cell)
    if turns := turns_in(cell):
        if wanted.measure != "items":
            raise InputError("holds chat turns, and nothing says how to measure them", _MEASURE_TEXT)
        source.note(f"The turns in `{wanted.column}` were counted, and not their tokens.")
        return len(turns)
    if isinstance(cell, list):
        _report_counted(source, wanted, "texts" if isinstance(cell[0], str) else "records")
        return len(cell)
    if isinstance(cell, str) and _NUMBER_LIST.fullmatch(cell.strip()):
        if "..." in cell:
            raise InputError("is a list that was shortened for printing", "Write the whole list, or its length.")
        return len(cell.strip()[1:-1].replace(",", " ").split())
    if wanted.measure == "items":
        raise InputError(f"is {shown(cell)}, which is not a list", "For text, set `measure: words`.")
    return _number(cell, decimal)


def _report_counted(source: LengthFile, wanted: Wanted, items: str) -> None:
    """Notes that a list's items were counted, or raises a doubt unless `measure: items` asked for that.

    The number of texts in a list is far below their length.
    """
    counted = f"`{wanted.column}` holds lists of {items}, whose items were counted, and not what is in them."
    if wanted.measure == "items":
        source.note(counted)
    else:
        key = f"{wanted.key}.measure"
        source.doubt(counted, f"If that is meant, set `{key}: items`; for text, set `tokenizer`.", key)


def _number(cell: Any, decimal: str | None) -> float:
    if isinstance(cell, str) and not cell.strip():
        raise InputError("is empty", NEVER_SKIPPED)
    value = None if isinstance(cell, bool | dict | bytes) else parse_number(str(cell), decimal)
    if value is None:
        hint = (
            " If the column holds text, set `measure` to characters, words or tokens." if isinstance(cell, str) else ""
        )
        raise InputError(f"is {shown(cell)}, which is not a number", NEVER_SKIPPED + hint)
    if value < 0 or not math.isfinite(value):
        raise InputError(f"is {shown(cell)}, which is not a length", NEVER_SKIPPED)
    return value
