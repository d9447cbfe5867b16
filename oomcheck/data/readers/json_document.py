"""A cursor over a JSON file that is one document."""

import json
import re
from collections.abc import Iterator
from typing import Any

from oomcheck.data import limits
from oomcheck.data.readers.length_file import LengthFile
from oomcheck.data.readers.text import text_blocks

Record = tuple[int, str, Any]
"""A line number, the key that the record is filed under or "", and the record."""

_SPACE = re.compile(r"(?:\s+|(?://|#).*)*")
MEND = "Mend it, or write the file again if it was cut short. A bad row is never skipped."
decode = json.JSONDecoder(strict=False).raw_decode


def reason_of(error: Exception) -> str:
    return "it nests too deeply" if isinstance(error, RecursionError) else str(getattr(error, "msg", error))[:80]


class Document:
    """Decodes a document record by record, since all of it as objects would take ten times the memory."""

    def __init__(self, source: LengthFile) -> None:
        self.source, self.text = source, ""
        self.at, self.line, self.counted = 0, 1, 0
        blocks, size = [], 0
        for block in text_blocks(source.path):
            blocks.append(block)
            if (size := size + len(block)) > limits.MAX_DOCUMENT_CHARACTERS:
                problem = f"a JSON document may have {limits.MAX_DOCUMENT_CHARACTERS:,} characters at most"
                raise source.error(problem, "Write it as JSON Lines.")
        self.text = "".join(blocks)

    def move_to(self, at: int) -> None:
        self.at, self.line, self.counted = at, 1, 0

    def check_ended(self) -> None:
        if self.peek():
            raise self.invalid("more follows the end of the document")

    def members(self) -> Iterator[Record]:
        for key in self.keys():
            yield self.line_here(), key, self.value()

    def keys(self) -> Iterator[str]:
        """Yields each key of the object at the cursor, or "" for each item of a list. The caller reads each value."""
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
        """Moves past spaces and comments, and returns the next character, or "" at the end."""
        if (character := self.text[self.at : self.at + 1]) in " \t\n/#\N{NO-BREAK SPACE}" and (
            space := _SPACE.match(self.text, self.at)
        ):
            self.at = space.end()
            return self.text[self.at : self.at + 1]
        return character

    def value(self) -> Any:
        try:
            value, self.at = decode(self.text, self.at)
        except (ValueError, RecursionError) as error:
            self.at = getattr(error, "pos", self.at)
            raise self.invalid(reason_of(error)) from None
        return value

    def line_here(self) -> int:
        self.line, self.counted = self.line + self.text.count("\n", self.counted, self.at), self.at
        return self.line

    def invalid(self, reason: str) -> Exception:
        return self.source.error(f"not valid JSON: {reason}", MEND, self.line_here())
