"""Which encoding a text file was saved in."""

import codecs


def detect_encoding(start: bytes) -> str:
    """From the first four bytes: UTF-32 or UTF-16 if they say so, and otherwise UTF-8 with or without a mark."""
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
