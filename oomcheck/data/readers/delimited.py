"""CSV and TSV, with the manifests of SpeechBrain, Common Voice, s3prl and deepspeech.pytorch."""

import csv
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from oomcheck.data.limits import MAX_LINE_CHARACTERS
from oomcheck.data.readers import audio, names
from oomcheck.data.readers.layout import SPACES, FileLayout, find_layout, is_blank, is_spaced, is_summary, split
from oomcheck.data.readers.length_file import Chunk, LengthFile, Wanted, chunked
from oomcheck.data.readers.numbers import decimal_mark, is_number, parse_number
from oomcheck.data.readers.quoting import TableLines
from oomcheck.data.readers.text import numbered_lines

Lines = Iterator[tuple[int, str]]
Lookup = Callable[[int, str], Any]
"""From a line number and a cell that names a file, to the wanted value."""

_SNIFFED_LINES, _SNIFFED_CHARACTERS = 1000, 2**22
_MEND = "Mend the row, and put quotes around a cell that holds the delimiter. A bad row is never skipped."


def read_delimited(source: LengthFile) -> Iterator[Chunk]:
    previous_limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
    try:
        lines = numbered_lines(source.path)
        start = _start(lines)
        filled = [(number, line) for number, line in start if not is_blank(line)]
        if not filled:
            return
        layout = find_layout(source, [line for _, line in filled])
        sample = [split(line, layout.delimiter, quoting=source.data.quoting) for _, line in filled[layout.start :]]
        places, lookups = _places(source, layout, sample)
        _check_top(source, layout, filled[: layout.start], places)
        first = filled[layout.start - 1][0] if layout.start else 0
        body = itertools.chain((pair for pair in start if pair[0] > first), lines)
        top = layout.start - 1 if layout.headed else layout.start
        table = [line for _, line in filled[top:]]
        spaced = is_spaced(table, layout.delimiter)
        source.filled_columns.update(
            name for row in sample for name, cell in zip(layout.names, row, strict=False) if cell
        )
        for chunk in chunked(_rows(source, layout, TableLines(source, layout, body, table), places)):
            cells = [list(map(str.strip, column)) if spaced else column for column in chunk.cells]
            for index, lookup in lookups.items():
                cells[index] = list(map(lookup, chunk.lines, cells[index]))
            yield chunk._replace(cells=cells)
    finally:
        csv.field_size_limit(previous_limit)


def _check_top(source: LengthFile, layout: FileLayout, top: list[tuple[int, str]], places: list[int]) -> None:
    """Notes or refuses what comes before the first row, so that no sample is lost there."""
    if layout.row_names:
        source.note(f"The header of {source.path} is one cell short, so each row was taken to start with its name.")
    if source.data.header or not top:
        return
    if not layout.headed:
        source.note(f"Up to line {top[-1][0]}, {source.path} was taken to hold a title and no samples.")
        return
    for number, line in top[:-1]:
        if _looks_like_row(source, line, layout, places):
            key = f"{source.key}.header"
            remedy = f"Move the header to the top. Set `{key}` to true if this is a title, or false if there is none."
            raise source.error(f"a row comes before the header on line {top[-1][0]}", remedy, number)


def _start(lines: Lines) -> list[tuple[int, str]]:
    """The first numbered lines, from which the layout is worked out."""
    start, size = [], 0
    for pair in itertools.dropwhile(lambda pair: is_blank(pair[1]), lines):
        start.append(pair)
        if (size := size + len(pair[1])) > _SNIFFED_CHARACTERS or len(start) == _SNIFFED_LINES:
            break
    return start


def _places(source: LengthFile, layout: FileLayout, sample: list[list[str]]) -> tuple[list[int], dict[int, Lookup]]:
    """The place of each wanted column, and a lookup for each whose value is in the file that its cell names."""
    places, lookups = [], {}
    for index, wanted in enumerate(source.wanted):
        if located := names.locate(source, layout.names, index):
            place, source.divisors[index] = located
            _check_unique(source, layout, place)
            column = [row[place] for row in sample if place < len(row)]
            others = (cell for row in sample[:100] for cell in row)
            source.decimals[index] = decimal_mark(column, others, layout.delimiter == ";")
            if layout.delimiter == ";" and not source.decimals[index] and any("." in cell for cell in column):
                source.note(f"In {source.path}, a point as in 1.234 was taken as a decimal point.")
        elif listed := _listed(source, layout, sample, wanted.column):
            place, lookups[index] = listed
        else:
            error = names.no_column(source, layout.names, index)
            if not layout.headed:
                error.remedy += " The file seems to have no header, so its columns are numbered."
            raise error
        places.append(place)
    return places, lookups


def _check_unique(source: LengthFile, layout: FileLayout, place: int) -> None:
    if layout.names.count(layout.names[place]) > 1:
        raise source.error(f"two columns are named `{layout.names[place]}`", "Rename one of them.")


def _listed(source: LengthFile, layout: FileLayout, sample: list[list[str]], column: str) -> tuple[int, Lookup] | None:
    """For a manifest without lengths: the place of the cell that names a file, and the lookup of its value."""
    place = next((place for row in sample[:1] for place, cell in enumerate(row) if audio.is_audio(cell)), None)
    if place is None or place >= len(layout.names):
        return None
    durations = os.path.join(os.path.dirname(source.path), "clip_durations.tsv")
    if names.plain(column) == "duration" and layout.names[place] == "path" and os.path.isfile(durations):
        return place, _common_voice(source, durations)
    if names.plain(column) in ("text", "transcript") and not layout.headed and len(layout.names) == 2:
        place = 1
    elif not audio.in_header(column) or (layout.headed and names.plain(column) != "duration"):
        return None
    return place, lambda line, cell: audio.listed_value(source, line, cell, column)


def _common_voice(source: LengthFile, path: str) -> Lookup:
    """A lookup of each clip's duration in Common Voice's `clip_durations.tsv`."""
    data = source.data.model_copy(update=dict.fromkeys(("id_column", "delimiter", "header", "quoting")))
    table = LengthFile(path, [Wanted("duration", source.wanted[0].key)], data, source.key)
    cells = {
        clip.strip(): cell
        for chunk in read_delimited(table)
        for clip, cell in zip(chunk.ids, chunk.cells[0], strict=True)
    }

    def lookup(line: int, clip: str) -> float:
        value = parse_number(cells.get(clip.strip(), ""), table.decimals[0])
        if value is None:
            raise source.error(f"{path} has no duration for {clip}", "Take both files from one release.", line)
        return value / table.divisors[0]

    return lookup


def _rows(source: LengthFile, layout: FileLayout, lines: TableLines, places: list[int]) -> Iterator[list[Any]]:
    """Each sample's line number, id and wanted cells. Blank lines, comments and repeated headers are passed over."""
    delimiter, width = layout.delimiter, len(layout.names)
    separator = None if delimiter == SPACES else delimiter
    id_place = names.id_place(source, layout.names) if layout.headed else 0 if width > 1 and 0 not in places else None
    probe = places[0] if places else 0
    heading = layout.names[probe] if layout.headed else None
    last: tuple[int, list[str]] = (0, [])
    for number, line in lines:
        cells = line.split(separator)
        if len(cells) != width or '"' in line or not (first := cells[probe].strip()) or first == heading:
            if is_blank(line):
                continue
            cells = lines.cells(number, line) if '"' in line else cells
            if line.lstrip().startswith("# ") and len(cells) != width:
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                cut = "is cut short" if len(cells) < width else "is too wide"
                raise source.error(f"the row {cut}: it has {len(cells)} cells, not {width}", _MEND, number)
            if layout.headed and width > 1 and [cell.strip() for cell in cells[:width]] == layout.names:
                continue
        last = number, cells
        yield [number, "" if id_place is None else cells[id_place], *[cells[place] for place in places]]
    if last[1] and 0 not in places and is_summary(last[1][0]):
        raise source.error("the last row looks like a summary, and not a sample", "Remove it.", last[0])


def _looks_like_row(source: LengthFile, line: str, layout: FileLayout, places: Sequence[int]) -> bool:
    cells = split(line, layout.delimiter)
    if len(cells) != len(layout.names) or line.startswith(("#", "sep=")):
        return False
    texts = [cells[place] for place, wanted in zip(places, source.wanted, strict=True) if wanted.is_text]
    return any(is_number(cells[place]) for place in places) or (bool(texts) and all(map(str.strip, [cells[0], *texts])))
