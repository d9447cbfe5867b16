"""The JSON that pandas writes with `orient="split"`: the names of the columns once, and each row as a list."""

from collections.abc import Iterator
from typing import Any

from oomcheck.data.readers.json_document import MEND, Document, Record

_KEYS = ("columns", "index", "data", "index_names", "column_names")


def split_records(document: Document) -> Iterator[Record] | None:
    """The records of a document in pandas' `split` form, or None for any other file."""
    if document.peek() != "{" or '"columns"' not in document.text:
        return None
    parts: dict[str, Any] = {}
    start, count = None, 0
    for key in document.keys():  # noqa: SIM118
        if key not in _KEYS or document.peek() != "[":
            return None
        if key == "data":  # read later, since the names may come after it
            start, count = document.at, sum(1 for _ in document.members())
        else:
            parts[key] = document.value()
    if start is None or "columns" not in parts:
        return None
    document.check_ended()
    columns, index = [str(name) for name in parts["columns"]], parts.get("index", [None] * count)
    if len(index) != count:
        raise document.source.error(f"its index has {len(index):,} rows, and its data {count:,}", MEND)
    for wanted in document.source.wanted:
        if columns.count(wanted.column) > 1:
            raise document.source.error(f"two columns are named `{wanted.column}`", "Rename one of them.")
    document.move_to(start)
    return _rows(document, columns, index)


def _rows(document: Document, columns: list[str], index: list[Any]) -> Iterator[Record]:
    for (line, _, row), label in zip(document.members(), index, strict=True):
        if not isinstance(row, dict) and not (isinstance(row, list) and len(row) == len(columns)):
            raise document.source.error(f"expected a list of {len(columns)} cells", MEND, line)
        record = row if isinstance(row, dict) else dict(zip(columns, row, strict=True))
        yield line, label if isinstance(label, str) else "", record
