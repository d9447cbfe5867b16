"""The records of a JSON or JSON Lines file, one at a time and each with its line."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from oomcheck.data.conversations import is_turn
from oomcheck.data.readers.coco import coco_records
from oomcheck.data.readers.json_document import MEND, Document, Record, decode, reason_of
from oomcheck.data.readers.length_file import LengthFile
from oomcheck.data.readers.names import find, locate
from oomcheck.data.readers.pandas_split import split_records
from oomcheck.data.readers.text import filled_lines, head

_WRAPPERS = ("samples", "utts", "data", "rows", "records", "items", "cuts", "examples")
_MOST_HEADER_KEYS = 64


class JsonRecords(NamedTuple):
    rows: Iterator[Record]
    header: dict[str, Any]
    """What an object holds ahead of its list of records."""


def read_records(source: LengthFile) -> JsonRecords:
    start = [line for line in head(source.path) if not is_comment(line)]
    named = source.data.format in ("jsonl", "nemo") or re.search(r"\.(jsonl|ndjson)(\.\w+)?$", source.path)
    if not start or ((len(start) > 1 or (named and start[0].lstrip()[0] == "{")) and _is_value(start[0])):
        return JsonRecords(_lines(source), {})
    document = _RecordFinder(source)
    for known_format in (coco_records, split_records):
        if (rows := known_format(document)) is not None:
            return JsonRecords(rows, {})
        document.move_to(0)
    return document.records()


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("//", "#"))


def _is_value(line: str) -> bool:
    """Whether a line is one whole JSON value, with at most a comma after it."""
    try:
        return decode(line.strip())[1] == len(line.strip().removesuffix(","))
    except (ValueError, RecursionError):
        return False


def _lines(source: LengthFile) -> Iterator[Record]:
    for number, line in filled_lines(source.path):
        line = line.strip()
        try:
            value, end = decode(line)
        except (ValueError, RecursionError) as error:
            if is_comment(line):
                continue
            raise source.error(f"not valid JSON: {reason_of(error)}", MEND, number) from None
        if end < len(line) and line[end:] != ",":
            raise source.error("not valid JSON: more follows the record on its line", MEND, number)
        yield number, "", value


class _RecordFinder(Document):
    """Finds the records in a document of no particular format."""

    def records(self) -> JsonRecords:
        if self.peek() != "{":
            return JsonRecords(self.sequence(), {})
        start = self.at
        header: dict[str, Any] = {}
        keys = self.keys()
        for key in keys:
            if key in _WRAPPERS and self.peek() in ("[", "{") and not self.is_column(key):
                return JsonRecords(self.wrapped(keys), header)
            header[key] = self.value()
            if len(header) == _MOST_HEADER_KEYS or (self.is_record(header[key]) and not self.is_column(key)):
                break
        self.move_to(start)
        if self.is_record(header) and not any(self.is_record(value) for value in header.values()):
            return JsonRecords(self.sequence(), {})
        if self.is_record(header) and all(isinstance(value, dict | list) for value in header.values()):
            return JsonRecords(self.sequence(), {})
        lists = [
            key
            for key, value in header.items()
            if isinstance(value, list) and any(isinstance(item, dict) for item in value[:1])
        ]
        if len(lists) == 1:
            keys = self.keys()
            while next(keys) != lists[0]:
                self.value()
            return JsonRecords(self.wrapped(keys), header)
        if lists:
            raise self.source.error(f"it holds several lists: {', '.join(lists)}", "Give each a file of its own.")
        return JsonRecords(self.wrapped(iter(())), {})

    def is_column(self, key: str) -> bool:
        return any(find([key], wanted.column) is not None for wanted in self.source.wanted)

    def is_record(self, value: Any) -> bool:
        wanted = self.source.wanted
        return isinstance(value, dict) and any(locate(self.source, list(value)[:1000], at) for at in range(len(wanted)))

    def sequence(self) -> Iterator[Record]:
        """The records of the lists, single records or tables of columns that follow one another in the document."""
        while start := self.peek():
            if start == "[":
                yield from self.members()
                continue
            line, value = self.line_here(), self.value()
            yield from ((line, "", row) for row in self.unpacked(line, value))

    def unpacked(self, line: int, value: Any) -> Iterator[Any]:
        """The rows of a value that is a table of columns, or else the value itself as one record.

        `{"length": [3, 4]}` and pandas' `{"length": {"0": 3, "1": 4}}` are tables.
        """
        if not (isinstance(value, dict) and value and all(isinstance(part, dict | list) for part in value.values())):
            yield value
            return
        if any(isinstance(part, list) and any(map(is_turn, part[:1])) for part in value.values()):
            yield value  # one conversation, and not a column of them
            return
        columns = [list(part.values()) if isinstance(part, dict) else part for part in value.values()]
        if len(set(map(len, columns))) > 1:
            raise self.source.error("its columns differ in length", MEND, line)
        yield from (dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True))

    def wrapped(self, later_keys: Iterator[str]) -> Iterator[Record]:
        """The records of the list or object at the cursor. Raises InputError if one of `later_keys` holds more."""
        yield from self.members()
        for key in later_keys:
            line, value = self.line_here(), self.value()
            if self.is_record(value) or (isinstance(value, list) and any(map(self.is_record, value[:1]))):
                raise self.source.error(f"`{key}` holds further samples", "Keep all samples in one list.", line)
        self.check_ended()
