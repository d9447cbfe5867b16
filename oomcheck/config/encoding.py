"""What saving or pasting does to a text file."""

import codecs
import re


def detect_encoding(start: bytes) -> str:
    """A file's encoding, from its first four bytes: UTF-32 or UTF-16 if they say so, else UTF-8 with any mark."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [byte == 0 for byte in start[:4]]
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    if zeros == [True, False, True, False]:
        return "utf-16-be"
    return "utf-8-sig"


def without_fences(text: str) -> str:
    """Empties the lines that fence a block pasted from Markdown. The other lines keep their numbers."""
    return re.sub(r"^```\w*[ \r]*$", "", text, flags=re.MULTILINE)
