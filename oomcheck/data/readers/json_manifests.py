"""JSON and JSON Lines, with the manifests of NeMo, Lhotse, SpeechBrain, ESPnet and deepspeech.pytorch."""

import itertools
from collections.abc import Iterator
from typing import Any

from oomcheck.data.readers import audio, names
from oomcheck.data.readers.json_records import read_records
from oomcheck.data.readers.length_file import CHUNK_ROWS, Chunk, LengthFile

_MISSING = object()
_TRANSCRIPTS = ("transcriptpath", "textfilepath")


def read_json(source: LengthFile) -> Iterator[Chunk]:
    rows, header = read_records(source)
    first = next(rows, None)
    if first is None:
        return
    rows = itertools.chain([first], rows)
    numbered = bool(source.wanted) and all(wanted.column.isdecimal() for wanted in source.wanted)
    if numbered and isinstance(first[2], list):  # pandas' orient="values"
        rows = ((line, key, _numbered(row)) for line, key, row in rows)
        first = (first[0], first[1], _numbered(first[2]))
    if not isinstance(first[2], dict):
        names.check_one_column(source)
        while block := list(itertools.islice(rows, CHUNK_ROWS)):
            lines, keys, values = zip(*block, strict=True)
            yield Chunk(lines, keys, [values] * len(source.wanted))
        return
    place = names.id_place(source, list(first[2]))
    id_key = None if place is None else list(first[2])[place]
    fields = [_Field(source, index, str(header.get("root_path") or "")) for index in range(len(source.wanted))]
    while block := list(itertools.islice(rows, CHUNK_ROWS)):
        lines, keys, records = zip(*block, strict=True)
        for line, record in zip(lines, records, strict=True):
            if not isinstance(record, dict):
                raise source.error("expected an object, as in the first row", "Mend or remove the row.", line)
        if any(wanted.is_text for wanted in source.wanted):
            source.filled_columns.update(key for record in records for key, value in record.items() if value)
        keyed = id_key is None or (keys[0] and source.data.id_column is None)
        ids = keys if keyed else [str(record.get(id_key, "")) for record in records]
        yield Chunk(lines, ids, [field.cells(lines, records) for field in fields])
    for field in fields:
        if not field.found:
            raise names.no_column(source, list(first[2]), field.index)


def _numbered(row: Any) -> Any:
    return {str(place): cell for place, cell in enumerate(row)} if isinstance(row, list) else row


class _Field:
    """Finds one wanted column in each record."""

    def __init__(self, source: LengthFile, index: int, root: str) -> None:
        self.source, self.index, self.root = source, index, root
        self.column = source.wanted[index].column
        self.key, self.found = self.column, False
        wanted = source.wanted[index]
        # Alpaca's `input` may be left out of many rows before the first that has it.
        self.may_come_later = wanted.is_text and sum(other.key == wanted.key for other in source.wanted) > 1

    def cells(self, lines: tuple[int, ...], records: tuple[dict[str, Any], ...]) -> list[Any]:
        cells = [
            record[self.key] if self.key in record else self.elsewhere(line, record)
            for line, record in zip(lines, records, strict=True)
        ]
        self.found = self.found or any(cell is not _MISSING for cell in cells)
        if not (self.found or self.may_come_later):
            raise names.no_column(self.source, list(records[0]), self.index)
        return [None if cell is _MISSING else cell for cell in cells]

    def elsewhere(self, line: int, record: dict[str, Any]) -> Any:
        """The column's value in a record that has no key of exactly its name, or `_MISSING`."""
        keys, column = list(record), names.plain(self.column)
        # SpeechBrain calls the seconds `length`, beside `wav`.
        if column == "duration" and "length" in record and "wav" in record and names.find(keys, column) is None:
            self.source.note("`length` was taken as the duration in seconds.")
            self.key = "length"
            return record["length"]
        if located := names.locate(self.source, keys, self.index):
            key, divisor = keys[located[0]], located[1]
            if divisor == 1:
                self.key = key
                return record[key]
            return _seconds(record[key], divisor)
        if (value := _nested(record, self.column.split("."))) is not _MISSING:
            return value
        if "tracks" in record or "supervisions" in record:
            try:
                return (
                    _cut_duration(record)
                    if column == "duration"
                    else _cut_text(record)
                    if column == "text"
                    else _MISSING
                )
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
                raise self.source.error("this is not a whole Lhotse cut", "Write the manifest again.", line) from None
        if column == "text" and "normalized_text" in record:
            return record["normalized_text"]
        choices = _TRANSCRIPTS if column in ("text", "transcript") else names.AUDIO_PATHS
        place = names.first_of(keys, choices)
        # In a manifest that gives durations, a row without one is a bad row: it may be a part of its file.
        if place is not None and (choices is _TRANSCRIPTS or self.only_lists_audio(record, keys[place])):
            return audio.listed_value(self.source, line, record[keys[place]], self.column, self.root)
        return _MISSING

    def only_lists_audio(self, record: dict[str, Any], key: str) -> bool:
        return key == "wav_path" and audio.in_header(self.column) and audio.is_audio(record[key])


def _seconds(value: Any, per_second: float) -> Any:
    try:
        return value if isinstance(value, bool) else float(value) / per_second
    except (TypeError, ValueError, OverflowError):
        return value


def _nested(value: Any, path: list[str]) -> Any:
    """The value at a path such as `input.0.shape.0`, or `_MISSING`."""
    for part in path:
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return _MISSING
    return value


def _cut_duration(cut: dict[str, Any]) -> float:
    """A Lhotse cut's seconds. A mixed cut has none of its own, and lasts until its last audible track ends."""
    if "tracks" not in cut:
        if not (duration := float(cut["duration"])) >= 0:
            raise ValueError(duration)
        return duration
    heard = [track for track in cut["tracks"] if not track.get("mute")] or cut["tracks"]
    return round(max(float(track.get("offset", 0)) + _cut_duration(track["cut"]) for track in heard), 8)


def _cut_text(cut: dict[str, Any]) -> str:
    if "tracks" in cut:
        return " ".join(filter(None, (_cut_text(track["cut"]) for track in cut["tracks"])))
    return " ".join(filter(None, (supervision.get("text") for supervision in cut.get("supervisions", ()))))
