"""Text files without a header: one number a line, and the lists of Kaldi, ESPnet and fairseq."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from oomcheck.data.readers import audio, names
from oomcheck.data.readers.layout import is_blank, is_summary, split
from oomcheck.data.readers.length_file import Chunk, LengthFile, chunked
from oomcheck.data.readers.numbers import decimal_mark, is_number, parse_number
from oomcheck.data.readers.text import filled_lines, head
from oomcheck.errors import InputError

_FRAMES = ("num_frames", "frames", "n_frames", "length")
_SAMPLES = ("num_samples", "samples", "length", "n_frames", "num_frames", "frames")
_FRAME_SHIFT = 0.01
_MEND = "Mend or remove the line. A bad line is never skipped, since it could be the longest."


def read_lines(source: LengthFile) -> Iterator[Chunk]:
    """Reads one number a line, or one text a line if the dim has a `measure`. The column may have any name."""
    names.check_one_column(source)
    lines = filled_lines(source.path)
    if not any(wanted.measure or wanted.tokenizer for wanted in source.wanted):
        lines = ((number, line.strip().rstrip(",;")) for number, line in lines if not _is_filler(line))
        start = list(itertools.islice(lines, 1000))
        mark = decimal_mark([line for _, line in start])
        source.decimals = dict.fromkeys(range(len(source.wanted)), mark)
        if mark == ",":
            source.note(f"{source.path} was read as one number a line, with decimal commas.")
        lines = itertools.chain(start, lines)
    return chunked((number, "", *[line] * len(source.wanted)) for number, line in lines)


def read_kaldi(source: LengthFile) -> Iterator[Chunk]:
    """Reads a Kaldi list, such as `utt2dur`, `utt2num_frames`, `segments` or `text`.

    Only the file's name tells the unit. A file of another name answers to any column name.
    """
    name, start = os.path.basename(source.path).lower(), head(source.path)
    if "segments" in name or (start and len(start[0].split()) == 4 and "utt2" not in name and name != "text"):
        _offer(source, ["duration"])
        return _copies(source, _segments(source))
    if "num_frames" in name:
        _offer(source, [*_FRAMES, "duration"])
        if _wants_duration(source):
            shift = _frame_shift(source)
            _divide_duration(source, 1 / shift)
            source.note(f"Durations come from frame counts at {shift:g} s a frame, a little under the truth.")
    elif "2dur" in name:
        _offer(source, ["duration"])
        if "reco2dur" in name:
            source.note("`reco2dur` holds whole recordings, which may be longer than the utterances.")
    else:
        names.check_one_column(source)
    if any(wanted.measure or wanted.tokenizer for wanted in source.wanted):
        texts = ((number, [*line.strip().split(None, 1), ""]) for number, line in filled_lines(source.path))
        return _copies(source, ((number, cells[0], cells[1]) for number, cells in texts))
    source.decimals = dict.fromkeys(range(len(source.wanted)), decimal_mark([line.split()[-1] for line in start]))
    return _copies(source, ((number, *cells) for number, cells in _fields(source, (2,), "an id and a length")))


def kaldi_file(folder: str, columns: Sequence[str]) -> str | None:
    """The file of a Kaldi data folder that best gives these columns."""
    choices = ["utt2dur", "segments", "utt2num_frames"]
    if any(names.plain(column) != "duration" for column in columns):
        choices.insert(0, choices.pop())
    return next((path for name in choices if os.path.isfile(path := os.path.join(folder, name))), None)


def read_espnet(source: LengthFile) -> Iterator[Chunk]:
    """Reads an ESPnet shape file. The length is the first number; a second is the feature or vocabulary size."""
    names.check_one_column(source)
    if _wants_duration(source):
        if any("," in line.split()[-1] and not line.rstrip().endswith((",1", ",2")) for line in head(source.path)[:1]):
            raise names.no_column(source, ["shape"], 0)
        _divide_duration(source, _sample_rate(source))

    def rows() -> Iterator[tuple[int, str, str]]:
        for number, (name, shape) in _fields(source, (2,), "an id and a shape"):
            if not all(size.isdecimal() for size in shape.split(",")):
                raise source.error(f"{shape[:40]!r} is not a shape", _MEND, number)
            yield number, name, shape.partition(",")[0]

    return _copies(source, rows())


def read_fairseq(source: LengthFile) -> Iterator[Chunk]:
    """Reads a fairseq manifest: the root folder, then lines of a path, a tab and a number of audio samples."""
    _offer(source, [*_SAMPLES, "duration"])
    start = [line for line in head(source.path) if not is_blank(line)]
    delimiter = next((mark for mark in "\t;," if any(mark in line for line in start[-2:])), "\t")

    def cells_of(line: str) -> list[str]:
        return [cell.strip() for cell in split(line, delimiter) if cell.strip()]

    def is_heading(cells: list[str]) -> bool:
        names_file = audio.is_audio(cells[0]) or (len(cells) > 1 and "." in cells[0])
        return not (names_file or is_number(cells[-1]))

    table = list(filter(None, map(cells_of, start)))
    headings = list(itertools.takewhile(is_heading, table))
    if table := table[len(headings) :]:
        mark = decimal_mark([cells[-1] for cells in table], (), delimiter == ";")
        # Counts are whole, so a lone separator can only mark thousands.
        mark = mark or ("," if any("." in cells[-1] for cells in table) else ".")
        source.decimals = dict.fromkeys(range(len(source.wanted)), mark)
        if _wants_duration(source):
            first = os.path.join(os.path.dirname(source.path), headings[-1][0] if headings else "", table[0][0])
            _divide_duration(source, _sample_rate(source, first))

    def rows() -> Iterator[tuple[int, str, str]]:
        lines = ((number, cells_of(line)) for number, line in filled_lines(source.path) if not is_blank(line))
        for number, cells in itertools.islice((pair for pair in lines if pair[1]), len(headings), None):
            if len(cells) != 2 or is_summary(cells[0]):
                raise source.error("expected a path, a tab and a number of samples", _MEND, number)
            yield number, cells[0], cells[1]

    return _copies(source, rows())


def _segments(source: LengthFile) -> Iterator[tuple[int, str, float]]:
    recordings: dict[str, str] | None = None
    for number, (name, recording, *times) in _fields(source, (4, 5), "an id, a recording, a start and an end"):
        start, end = (_time(source, number, time) for time in times[:2])
        if end == -1:
            recordings = _recordings(source) if recordings is None else recordings
            if recording not in recordings:
                remedy = "An end of -1 needs the recording's length in `reco2dur`, beside this file."
                raise source.error(f"the length of the recording {recording} is not known", remedy, number)
            end = _time(source, number, recordings[recording])
        if not 0 <= start <= end:
            raise source.error(f"the segment runs from {start:g} to {end:g}", _MEND, number)
        yield number, name, round(end - start, 9)


def _recordings(source: LengthFile) -> dict[str, str]:
    path = os.path.join(os.path.dirname(source.path), "reco2dur")
    rows = _fields(replace(source, path=path), (2,), "an id and a length") if os.path.isfile(path) else ()
    return {name: length for _, (name, length) in rows}


def _time(source: LengthFile, number: int, text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise source.error(f"{text[:40]!r} is not a time", _MEND, number) from None


def _fields(source: LengthFile, counts: tuple[int, ...], expected: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in filled_lines(source.path):
        if not line.startswith("# "):
            if len(cells := line.split()) not in counts:
                raise source.error(f"expected {expected}, but got {line.strip()[:60]!r}", _MEND, number)
            yield number, cells


def _is_filler(line: str) -> bool:
    return is_blank(line) or (line.startswith("#") and line[1:2] in " #" and not is_number(line[1:]))


def _copies(source: LengthFile, rows: Iterator[tuple[Any, ...]]) -> Iterator[Chunk]:
    """Chunks in which each row's one value serves every wanted column."""
    return (chunk._replace(cells=list(chunk.cells) * len(source.wanted)) for chunk in chunked(rows))


def _offer(source: LengthFile, offered: Sequence[str]) -> None:
    """Raises InputError unless every wanted column is among the `offered` names."""
    for index, wanted in enumerate(source.wanted):
        if names.find(offered, wanted.column) is None:
            raise names.no_column(source, list(dict.fromkeys([offered[0], offered[-1]])), index)


def _wants_duration(source: LengthFile) -> bool:
    return any(names.plain(wanted.column) == "duration" for wanted in source.wanted)


def _divide_duration(source: LengthFile, divisor: float) -> None:
    source.divisors = {
        at: divisor for at, wanted in enumerate(source.wanted) if names.plain(wanted.column) == "duration"
    }


def _frame_shift(source: LengthFile) -> float:
    path = os.path.join(os.path.dirname(source.path), "frame_shift")
    shift = parse_number("".join(head(path)[:1]), ".") if os.path.isfile(path) else _FRAME_SHIFT
    if shift is None or not 0 < shift <= 1:
        raise InputError("this is not a frame shift", "Write it in seconds, as 0.01.", file=path, line=1)
    return shift


def _sample_rate(source: LengthFile, first_audio: str = "") -> float:
    if source.data.sample_rate:
        return source.data.sample_rate
    if os.path.isfile(first_audio):
        rate = audio.read_header(first_audio)[1]
        source.note(f"Every audio file is taken to have the sample rate of the first, {rate:,} Hz.")
        return rate
    remedy = "Set `data.sample_rate`, or use the column `length` with a `scale` to match."
    raise InputError(f"{source.path} counts samples, and does not give their rate", remedy, key=f"{source.key}.file")
