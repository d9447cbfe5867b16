"""Lengths from the headers of audio files: a folder of them, or a manifest that only lists them."""

import os
import wave
from collections.abc import Iterator
from pathlib import Path

from oomcheck.data.readers.folders import files_below
from oomcheck.data.readers.length_file import CHUNK_ROWS, Chunk, LengthFile
from oomcheck.data.readers.names import SAMPLE_COUNTS, no_column, plain
from oomcheck.errors import InputError

AUDIO_SUFFIXES = (
    ".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".sph", ".aif", ".aiff", ".au", ".caf", ".w64", ".m4a", ".aac",
    ".wma", ".webm", ".amr",
)  # fmt: skip
"""With some that cannot be read, so that such a file is an error and is not passed over."""


def is_audio(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower().endswith(AUDIO_SUFFIXES)


def in_header(column: str) -> bool:
    """Whether an audio file's header gives this column."""
    return plain(column) in ("duration", *SAMPLE_COUNTS)


def read_audio(source: LengthFile) -> Iterator[Chunk]:
    """Reads the header of one audio file, or of every one below a folder in the order of their paths."""
    for index, wanted in enumerate(source.wanted):
        if not in_header(wanted.column):
            raise no_column(source, ["duration", "num_samples"], index)
    folder = source.path if os.path.isdir(source.path) else os.path.dirname(source.path)
    paths = files_below(folder, is_audio) if folder == source.path else [source.path]
    for start in range(0, len(paths), CHUNK_ROWS):
        block = paths[start : start + CHUNK_ROWS]
        cells = [[header_value(path, wanted.column) for path in block] for wanted in source.wanted]
        yield Chunk((), [os.path.relpath(path, folder) for path in block], cells)


def header_value(path: str, column: str) -> float:
    samples, rate = read_header(path)
    return samples / rate if plain(column) == "duration" else samples


def listed_value(source: LengthFile, line: int, name: object, column: str, root: str = "") -> float | str:
    """The length of an audio file that a manifest lists, or the text of a transcript."""
    listed = os.path.join(root, str(name).strip())
    beside = os.path.join(os.path.dirname(source.path), listed)
    path = next((path for path in (beside, listed) if os.path.isfile(path)), None)
    if path is None:
        remedy = "The manifest has no lengths, so they must come from the files that it lists."
        raise source.error(f"there is no file {beside}", remedy, line)
    if not in_header(column):
        return Path(path).read_text("utf-8-sig", "replace").strip()
    try:
        return header_value(path, column)
    except InputError as error:
        raise source.error(f"{path}: {error.problem}", error.remedy, line) from None


def read_header(path: str) -> tuple[int, int]:
    """The number of samples in one channel, and the sample rate."""
    try:
        import soundfile
    except (ImportError, OSError):
        return _wave_header(path)
    try:
        info = soundfile.info(os.fsencode(path))
    except (RuntimeError, TypeError) as error:
        problem = f"cannot read the audio header: {getattr(error, 'error_string', error)}"
        raise InputError(problem, "Replace the file, or list the durations in a CSV file.", file=path) from None
    return info.frames, info.samplerate


def _wave_header(path: str) -> tuple[int, int]:
    try:
        with wave.open(path) as file:
            if file.getframerate():
                return file.getnframes(), file.getframerate()
    except (wave.Error, EOFError, RuntimeError):
        pass
    raise InputError("without soundfile only plain WAV files can be read", "Install oomcheck[data].", file=path)
