"""Chooses the reader for a file, from `data.format` or from the file's name and content."""

import os
import re
from collections.abc import Callable, Iterator

from oomcheck.data.readers import keyed
from oomcheck.data.readers.arrow import dataset_files, read_arrow
from oomcheck.data.readers.audio import is_audio, read_audio
from oomcheck.data.readers.delimited import read_delimited
from oomcheck.data.readers.folders import files_below
from oomcheck.data.readers.images import is_image, read_images, size_column
from oomcheck.data.readers.json_manifests import read_json
from oomcheck.data.readers.json_records import is_comment
from oomcheck.data.readers.layout import WHOLE_LINE, find_layout, is_blank
from oomcheck.data.readers.length_file import Chunk, LengthFile
from oomcheck.data.readers.names import locate
from oomcheck.data.readers.npy import read_npy
from oomcheck.data.readers.numbers import is_number
from oomcheck.data.readers.text import filled_lines, head

Reader = Callable[[LengthFile], Iterator[Chunk]]

_READERS: dict[str, Reader] = {
    **dict.fromkeys(("csv", "tsv", "commonvoice"), read_delimited),
    **dict.fromkeys(("json", "jsonl", "nemo", "lhotse", "coco"), read_json),
    **dict.fromkeys(("parquet", "arrow"), read_arrow),
    "lines": keyed.read_lines,
    "kaldi": keyed.read_kaldi,
    "espnet": keyed.read_espnet,
    "fairseq": keyed.read_fairseq,
    "npy": read_npy,
    "audio": read_audio,
    "images": read_images,
}
_MAGIC = {b"\x93NUMPY": "npy", b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_KALDI_NAME = re.compile(r"utt2dur|reco2dur|utt2num_frames|(^|[._-])segments$|^text$")
_FAIRSEQ_ROW = r'[^\t]+\.[a-zA-Z]\w{1,3}(:\d+:\d+)?"?[\t;,]+"?\d[\d.,eE+\s]*"?[\t;,]*'
_TABLE_NAME = re.compile(r"\.[ct]sv(\.(gz|bz2|xz))?$")


def read_chunks(source: LengthFile) -> Iterator[Chunk]:
    kind = source.data.format
    if os.path.isdir(source.path):
        return _folder_reader(source)(source)
    if not os.path.isfile(source.path):
        raise source.error("it is not a regular file", "Save the lengths to a file.")
    # SpeechBrain and deepspeech.pytorch each have a CSV and a JSON form, which the content tells apart.
    return _READERS[kind if kind in _READERS else _detect(source)](source)


def _folder_reader(source: LengthFile) -> Reader:
    kind, folder = source.data.format, source.path
    if kind == "images" or (kind is None and _wants_images(source)):
        return read_images
    if kind in (None, "kaldi") and (file := keyed.kaldi_file(folder, [wanted.column for wanted in source.wanted])):
        source.path = file
        return keyed.read_kaldi
    if kind in (None, "arrow", "parquet") and dataset_files(folder):
        return read_arrow
    if kind in (None, "audio"):
        return read_audio
    raise source.error(f"it is a folder with nothing in the format {kind}", "Name a file, or a pattern for several.")


def _wants_images(source: LengthFile) -> bool:
    """Whether a folder is to be read as images: by the dims' columns or, if they name none, by what is in it."""
    if dataset_files(source.path):
        return False
    if source.wanted:
        return any(size_column(wanted.column) for wanted in source.wanted)
    return not keyed.kaldi_file(source.path, []) and not files_below(source.path, is_audio)


def _detect(source: LengthFile) -> str:
    """A file's format, from its first bytes, its name and its first lines."""
    name = os.path.basename(source.path).lower()
    with open(source.path, "rb") as file:
        start = file.read(8)
    for magic, kind in _MAGIC.items():
        if start.startswith(magic) or name.endswith(f".{kind}"):
            return kind
    if is_audio(name):
        return "audio"
    if is_image(name):
        return "images"
    lines = head(source.path)
    first = next((line for line in lines if not is_comment(line)), "")
    if re.match(r'\s*(\{\s*("|\}|$)|\[\s*([-\d"{\[\]]|$))', first) and not _TABLE_NAME.search(name):
        return "json"
    lines = [line for line in lines if not is_blank(line)]
    if not lines and not any(filled_lines(source.path)):
        raise source.error("there are no samples in it", "Give a file with a row for each sample.")
    return _text_format(source, name, lines) if lines else "lines"


def _text_format(source: LengthFile, name: str, lines: list[str]) -> str:
    """The format of a text file that is not JSON, from its name and its first lines."""
    if source.data.delimiter or source.data.header:
        return "csv"
    layout = find_layout(source, lines)
    found = [locate(source, layout.names, index) for index in range(len(source.wanted))]
    if layout.headed and found and all(found):
        return "csv"
    if _KALDI_NAME.search(name) and not _TABLE_NAME.search(name):
        return "kaldi"
    rows = [line.strip() for line in lines if not line.startswith("# ")] or lines
    if re.search(r"(^|_)shape(\.|$)", name) or _most(rows, r"[^\s,]+ \d+(,\d+){2,}"):
        return "espnet"
    if found and all(found) and not layout.headed and len(layout.names) > 1:
        return "csv"
    if is_number(rows[0].rstrip(",;")) and sum(is_number(row.rstrip(",;")) for row in rows) * 2 >= len(rows):
        return "lines"
    if not layout.headed and not re.fullmatch(_FAIRSEQ_ROW, rows[0][:2000]) and _most(rows[1:], _FAIRSEQ_ROW):
        return "fairseq"
    if _TABLE_NAME.search(name) or source.data.format:
        return "csv"
    if any(wanted.measure or wanted.tokenizer for wanted in source.wanted):
        return "lines"
    if (
        not layout.headed
        and layout.delimiter != WHOLE_LINE
        and _most(rows, r"[^\s,;]+\s+([\d.]+|\S+\s+[\d.]+\s+[-\d.]+)")
    ):
        return "kaldi"
    return "csv"


def _most(lines: list[str], pattern: str) -> bool:
    """Whether more than half of the lines match the pattern."""
    return sum(bool(re.fullmatch(pattern, line[:2000])) for line in lines) * 2 > len(lines)
