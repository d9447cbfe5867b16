"""The records of a JSON or JSON Lines file, one at a time and each with its line."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from oomcheck.data import limits
from oomcheck.data.readers.names import find, locate
from oomcheck.data.readers.source import Source
from oomcheck.data.readers.text import filled_lines, head, text_blocks

Record = tuple[int, str, Any]
"""A line number, the key that the record is filed under or "", and the record."""

_WRAPPERS = ("samples", "utts", "data", "rows", "records", "items", "cuts", "examples")
_MOST_HEADER_KEYS = 64
_SPACE = re.compile(r"(?:\s+|(?://|#).*)*")
_MEND = "Mend it, or write the file again if it was cut short. A bad row is never skipped."
_decode = json.JSONDecoder(strict=False).raw_decode


class Records(NamedTuple):
    rows: Iterator[Record]
    header: dict[str, Any]
    """What an object holds ahead of its list of records."""


def read_records(source: Source) -> Records:
    start = [line for line in head(source.path) if not is_comment(line)]
    named = source.data.format in ("jsonl", "nemo") or re.search(r"\.(jsonl|ndjson)(\.\w+)?$", source.path)
    if not start or ((len(start) > 1 or (named and start[0].lstrip()[0] == "{")) and _is_value(start[0])):
        return Records(_lines(source), {})
    return _Document(source).records()


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("//", "#"))


def _is_value(line: str) -> bool:
    try:
        return _decode(line.strip())[1] == len(line.strip().removesuffix(","))
    except (ValueError, RecursionError):
        return False


def _lines(source: Source) -> Iterator[Record]:
    for number, line in filled_lines(source.path):
        line = line.strip()
        try:
            value, end = _decode(line)
        except (ValueError, RecursionError) as error:
            if is_comment(line):
                continue
            raise source.error(f"not valid JSON: {_reason(error)}", _MEND, number) from None
        if end < len(line) and line[end:] != ",":
            raise source.error("not valid JSON: more follows the record on its line", _MEND, number)
        yield number, "", value


def _reason(error: Exception) -> str:
    return "it nests too deeply" if isinstance(error, RecursionError) else str(getattr(error, "msg", error))[:80]


class _Document:
    """Decodes a document record by record, since all of it as objects would take ten times the memory."""

    def __init__(self, source: Source) -> None:
        self.source, self.text = source, ""
        self.at, self.line, self.counted = 0, 1, 0
        blocks, size = [], 0
        for block in text_blocks(source.path):
            blocks.append(block)
            if (size := size + len(block)) > limits.MAX_DOCUMENT_CHARACTERS:
                problem = f"a JSON document may have {limits.MAX_DOCUMENT_CHARACTERS:,} characters at most"
                raise source.error(problem, "Write it as JSON Lines.")
        self.text = "".join(blocks)

    def records(self) -> Records:
        if self.peek() != "{":
            return Records(self.sequence(), {})
        start = self.at
        header: dict[str, Any] = {}
        keys = self.keys()
        for key in keys:
            if key in _WRAPPERS and self.peek() in ("[", "{") and not self.is_column(key):
                return Records(self.wrapped(keys), header)
            header[key] = self.value()
            if len(header) == _MOST_HEADER_KEYS or (self.is_record(header[key]) and not self.is_column(key)):
                break
        self.at, self.line, self.counted = start, 1, 0
        if self.is_record(header) and not any(self.is_record(value) for value in header.values()):
            return Records(self.sequence(), {})
        if self.is_record(header) and all(isinstance(value, dict | list) for value in header.values()):
            return Records(self.sequence(), {})
        lists = [
            key
            for key, value in header.items()
            if isinstance(value, list) and any(isinstance(item, dict) for item in value[:1])
        ]
        if len(lists) == 1:
            keys = self.keys()
            while next(keys) != lists[0]:
                self.value()
            return Records(self.wrapped(keys), header)
        if lists:
            raise self.source.error(f"it holds several lists: {', '.join(lists)}", "Give each a file of its own.")
        return Records(self.wrapped(iter(())), {})

    def is_column(self, key: str) -> bool:
        return any(find([key], wanted.column) is not None for wanted in self.source.wanted)

    def is_record(self, value: Any) -> bool:
        wanted = self.source.wanted
        return isinstance(value, dict) and any(locate(self.source, list(value)[:1000], at) for at in range(len(wanted)))

    def sequence(self) -> Iterator[Record]:
        """Lists of records, records, or tables of columns, one after another."""
        while start := self.peek():
            if start == "[":
                yield from self.members()
                continue
            line, value = self.line_here(), self.value()
            yield from ((line, "", row) for row in self.unpacked(line, value))

    def unpacked(self, line: int, value: Any) -> Iterator[Any]:
        """`{"length": [3, 4]}` and pandas' `{"length": {"0": 3, "1": 4}}` are tables; anything else is one record."""
        if not (isinstance(value, dict) and value and all(isinstance(part, dict | list) for part in value.values())):
            yield value
            return
        columns = [list(part.values()) if isinstance(part, dict) else part for part in value.values()]
        if len(set(map(len, columns))) > 1:
            raise self.source.error("its columns differ in length", _MEND, line)
        yield from (dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True))

    def wrapped(self, later_keys: Iterator[str]) -> Iterator[Record]:
        yield from self.members()
        for key in later_keys:
            line, value = self.line_here(), self.value()
            if self.is_record(value) or (isinstance(value, list) and any(map(self.is_record, value[:1]))):
                raise self.source.error(f"`{key}` holds further samples", "Keep all samples in one list.", line)
        if self.peek():
            raise self.invalid("more follows the end of the document")

    def members(self) -> Iterator[Record]:
        for key in self.keys():
            yield self.line_here(), key, self.value()

    def keys(self) -> Iterator[str]:
        """Steps through a list or an object. The caller reads each value."""
        closer = "]" if self.peek() == "[" else "}"
        self.at += 1
        while self.peek() != closer:
            key = self.value() if closer == "}" else ""
            if closer == "}":
                if not isinstance(key, str) or self.peek() != ":":
                    raise self.invalid("expected a key and a colon")
                self.at += 1
                self.peek()
            yield key
            if self.peek() == ",":
                self.at += 1
            elif self.peek() != closer:
                raise self.invalid(f"expected a comma or {closer}")
        self.at += 1

    def peek(self) -> str:
        if (character := self.text[self.at : self.at + 1]) in " \t\n/#\N{NO-BREAK SPACE}" and (
            space := _SPACE.match(self.text, self.at)
        ):
            self.at = space.end()
            return self.text[self.at : self.at + 1]
        return character

    def value(self) -> Any:
        try:
            value, self.at = _decode(self.text, self.at)
        except (ValueError, RecursionError) as error:
            self.at = getattr(error, "pos", self.at)
            raise self.invalid(_reason(error)) from None
        return value

    def line_here(self) -> int:
        self.line, self.counted = self.line + self.text.count("\n", self.counted, self.at), self.at
        return self.line

    def invalid(self, reason: str) -> Exception:
        return self.source.error(f"not valid JSON: {reason}", _MEND, self.line_here())
