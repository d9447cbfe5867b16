"""Turns the cells of a column into numbers: by reading them, or by measuring text and lists."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oomcheck.data.readers.numbers import parse_number
from oomcheck.data.readers.source import Chunk, Source, Wanted
from oomcheck.errors import InputError

_NEVER_SKIPPED = "Mend or remove the row. A bad row is never skipped, since it could be the longest."
_NUMBER_LIST = re.compile(r"\[[-+\d\s,.eE]*\]")


def measure_chunk(source: Source, chunk: Chunk, index: int, rows_before: int) -> np.ndarray:
    """The values of one wanted column. Raises InputError at the first cell that is no length."""
    wanted, cells, decimal = source.wanted[index], chunk.cells[index], source.decimals.get(index)
    values = _plain_numbers(cells, wanted, decimal)
    if values is None:
        measured = []
        for row, cell in enumerate(cells):
            try:
                measured.append(_measure(cell, wanted, decimal))
            except InputError as error:
                place = "" if chunk.lines else f"row {rows_before + row + 1}: "
                problem = f"{place}`{wanted.column}` {error.problem}"
                raise source.error(problem, error.remedy, chunk.lines[row] if chunk.lines else None) from None
        if wanted.tokenizer:
            measured = _token_counter(wanted.tokenizer, wanted.key)(measured)
        values = np.array(measured, float)
    return values / source.divisors.get(index, 1)


def _plain_numbers(cells: Sequence[Any] | np.ndarray, wanted: Wanted, decimal: str | None) -> np.ndarray | None:
    """The quick way, for a chunk in which nothing is unusual."""
    if isinstance(cells, np.ndarray):
        # A float32 of 12.3 is 12.30000019, which would round up to one frame more than 12.3 does.
        values = (cells.astype(str) if cells.dtype == np.float32 else cells).astype(float)
    elif wanted.measure or wanted.tokenizer or not set(map(type, cells)) <= {str, int, float}:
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


def _measure(cell: Any, wanted: Wanted, decimal: str | None) -> Any:
    """A number, or the text itself if it is for a tokenizer."""
    if cell is None:
        raise InputError("is missing", _NEVER_SKIPPED)
    if wanted.tokenizer or wanted.measure in ("characters", "words"):
        if not isinstance(cell, str):
            raise InputError(f"is {_shown(cell)}, which is not text", "Remove `measure`, or name a column of text.")
        return cell if wanted.tokenizer else len(cell if wanted.measure == "characters" else cell.split())
    if isinstance(cell, list):
        return len(cell)
    if isinstance(cell, str) and _NUMBER_LIST.fullmatch(cell.strip()):
        if "..." in cell:
            raise InputError("is a list that was shortened for printing", "Write the whole list, or its length.")
        return len(cell.strip()[1:-1].replace(",", " ").split())
    if wanted.measure == "items":
        raise InputError(f"is {_shown(cell)}, which is not a list", "For text, set `measure: words`.")
    return _number(cell, decimal)


def _number(cell: Any, decimal: str | None) -> float:
    if isinstance(cell, str) and not cell.strip():
        raise InputError("is empty", _NEVER_SKIPPED)
    value = None if isinstance(cell, bool | dict | bytes) else parse_number(str(cell), decimal)
    if value is None:
        hint = " If the column holds text, set `measure` to characters, words or tokens." * isinstance(cell, str)
        raise InputError(f"is {_shown(cell)}, which is not a number", _NEVER_SKIPPED + hint)
    if value < 0 or not math.isfinite(value):
        raise InputError(f"is {_shown(cell)}, which is not a length", _NEVER_SKIPPED)
    return value


def _shown(cell: Any) -> str:
    text = repr(cell) if isinstance(cell, str) else str(cell)
    return text if len(text) <= 40 else f"{text[:37]}..."


@functools.lru_cache(maxsize=4)
def _token_counter(name: str, key: str) -> Callable[[list[str]], list[int]]:
    try:
        if name.endswith(".json"):
            from tokenizers import Tokenizer

            plain = Tokenizer.from_file(name)
            plain.no_truncation()
            plain.no_padding()
            return lambda texts: [len(encoding.ids) for encoding in plain.encode_batch(texts)]
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ImportError as error:
        problem = f"counting tokens needs {error.name or 'transformers'}"
        raise InputError(problem, "Install oomcheck[huggingface].", key=f"{key}.tokenizer") from None
    except Exception as error:
        problem = f"cannot load the tokenizer: {str(error).strip().partition(chr(10))[0]}"
        raise InputError(problem, "Give a hub id, or a folder that holds one.", key=f"{key}.tokenizer") from None
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        remedy = "Give a folder with the tokenizer's own files, and not only config.json."
        raise InputError("the tokenizer has no vocabulary", remedy, key=f"{key}.tokenizer")
    return lambda texts: list(map(len, tokenizer(texts, padding=False, truncation=False, verbose=False)["input_ids"]))
