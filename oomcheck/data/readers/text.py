"""Opens a file that may be compressed and in any common encoding, within the limits."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from oomcheck.config.encoding import detect_encoding, without_fences
from oomcheck.data import limits
from oomcheck.errors import InputError

_BLOCK_BYTES = 2**20
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_OTHER_KINDS = {b"PK\x03\x04": "a zip or Excel file", b"\xd0\xcf\x11\xe0": "an Excel file", b"\x28\xb5\x2f\xfd": "zstd"}


def byte_blocks(path: str) -> Iterator[bytes]:
    """The file's bytes in pieces, unpacked if it is gzip, bzip2 or xz."""
    with open(path, "rb") as raw:
        start = raw.peek(8)
        opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
        with opener(raw) if opener else contextlib.nullcontext(raw) as file:
            done = 0
            try:
                while block := file.read(_BLOCK_BYTES):
                    done += len(block)
                    _check_size(path, done, raw.tell())
                    yield block
            except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
                raise InputError(f"it is cut short or damaged: {error}", "Copy it again.", file=path) from None


def text_blocks(path: str) -> Iterator[str]:
    """The text in pieces, with every line ending as a newline."""
    fenced = None
    for text in _decoded(path):
        # Files that were joined have a byte order mark in the middle, and DOS ends a file with Ctrl-Z.
        text = text.replace("\ufeff", "").replace("\x1a", "")
        fenced = text.startswith("```") if fenced is None else fenced
        yield without_fences(text) if fenced else text


def _decoded(path: str) -> Iterator[str]:
    decoder = None
    for block in byte_blocks(path):
        if decoder is None:
            characters = codecs.getincrementaldecoder(_encoding(path, block))("replace")
            decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        yield decoder.decode(block)
    if decoder:
        yield decoder.decode(b"", True)


def numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    """Each line without its ending, numbered from 1."""
    number, rest = 1, ""
    for block in text_blocks(path):
        if not rest and block.isspace() and block.endswith("\n"):
            number += block.count("\n")
            continue
        lines = (rest + block).split("\n")
        if len(lines[0]) > limits.MAX_LINE_CHARACTERS:
            problem = f"the line has more than {limits.MAX_LINE_CHARACTERS:,} characters"
            raise InputError(problem, "Check that this file has a line for each sample.", file=path, line=number)
        rest = lines.pop()
        yield from enumerate(lines, number)
        number += len(lines)
    if rest:
        yield number, rest


def filled_lines(path: str) -> Iterator[tuple[int, str]]:
    return (pair for pair in numbered_lines(path) if pair[1] and not pair[1].isspace())


def head(path: str) -> list[str]:
    """The first lines that are not blank. The last may be incomplete."""
    start = next((block for block in text_blocks(path) if block.strip()), "")
    return [line for line in start.lstrip().split("\n", 200)[:200] if line.strip()]


def _check_size(path: str, unpacked: int, packed: int) -> None:
    if unpacked > limits.MAX_FILE_BYTES:
        raise InputError(f"it holds more than {limits.MAX_FILE_BYTES:,} bytes", "Keep only the lengths.", file=path)
    if unpacked > max(packed * limits.MAX_EXPANSION, limits.FREE_EXPANSION_BYTES):
        problem = f"it expands to more than {limits.MAX_EXPANSION} times its size"
        raise InputError(problem, "If that is right, unpack it first.", file=path)


def _encoding(path: str, start: bytes) -> str:
    """The encoding of a file that starts with these bytes. Raises InputError if it is not text."""
    for magic, kind in _OTHER_KINDS.items():
        if start.startswith(magic):
            raise InputError(f"it is {kind}, which cannot be read", "Unpack it, or save it as CSV.", file=path)
    encoding = detect_encoding(start)
    if encoding != "utf-8-sig":
        return encoding
    if start[:4096].count(b"\0") * 50 > len(start[:4096]) + 50 or b"\0" in start[:8]:
        raise InputError("it is not text, or any known length format", "Save the lengths as CSV.", file=path)
    try:
        codecs.getincrementaldecoder(encoding)().decode(start)
    except UnicodeDecodeError:
        return encoding if start.startswith(codecs.BOM_UTF8) else "cp1252"
    return encoding
