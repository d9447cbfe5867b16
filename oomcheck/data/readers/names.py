"""Finds the columns that a config names among those that a file has."""

import os
import re
from collections.abc import Sequence

from oomcheck.data.readers.length_file import LengthFile
from oomcheck.errors import InputError
from oomcheck.suggest import suggest

SAMPLE_COUNTS = ("numsamples", "nsamples", "samples", "length", "numframes", "nframes", "frames")
AUDIO_PATHS = (
    "audiofilepath",
    "audiofilename",
    "wavpath",
    "wavfilename",
    "audiopath",
    "filepath",
    "path",
    "wav",
    "audio",
)
_IDS = ("id", "uttid", "utteranceid", "utt", "uid", "key", "sampleid", "clip", *AUDIO_PATHS, "filename", "file", "name")
_PER_SECOND = {
    **{f"duration{unit}": 1.0 for unit in ("s", "sec", "secs", "seconds")},
    **{f"duration{unit}": 1000.0 for unit in ("ms", "msec", "milliseconds")},
}


def plain(name: str) -> str:
    """The name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name[:200].casefold())


def find(names: Sequence[str], column: str) -> int | None:
    """The place of `column` among the names, written exactly so or else in any style."""
    if column in names:
        return names.index(column)
    return first_of(names, [plain(column)]) if plain(column) else None


def first_of(names: Sequence[str], choices: Sequence[str]) -> int | None:
    """The place among `names` of the first of `choices` that is there. The choices are in `plain` form."""
    plains = [plain(name) for name in names]
    return next((plains.index(choice) for choice in choices if choice in plains), None)


def locate(source: LengthFile, names: Sequence[str], index: int) -> tuple[int, float] | None:
    """The place of a wanted column, and what to divide it by: `duration` can come from other units."""
    column = source.wanted[index].column
    if (place := find(names, column)) is not None:
        return place, 1.0
    if plain(column) != "duration":
        return None
    if (place := first_of(names, list(_PER_SECOND))) is not None:
        return place, _PER_SECOND[plain(names[place])]
    if source.data.sample_rate and (place := first_of(names, SAMPLE_COUNTS)) is not None:
        return place, source.data.sample_rate
    return None


def id_place(source: LengthFile, names: Sequence[str]) -> int | None:
    if source.data.id_column is None:
        return first_of(names, _IDS)
    if (place := find(names, source.data.id_column)) is None:
        problem = f"{source.path} has no column `{source.data.id_column}`"
        raise InputError(problem, suggest(source.data.id_column, names, "columns"), key=f"{source.key}.id_column")
    return place


def no_column(source: LengthFile, names: Sequence[str], index: int) -> InputError:
    wanted = source.wanted[index]
    remedy = suggest(wanted.column, [name.strip() for name in names[:1000] if name.strip()], "columns")
    if plain(wanted.column) == "duration" and first_of(names, SAMPLE_COUNTS) is not None:
        remedy += " If the file counts audio samples, set `data.sample_rate` to get `duration`."
    return InputError(f"{source.path} has no column `{wanted.column}`", remedy, key=f"{wanted.key}.column")


def check_one_column(source: LengthFile) -> None:
    """Refuses dims that name different columns, since a file of bare numbers answers to any name but only to one."""
    for wanted in source.wanted:
        if plain(wanted.column) != plain(source.wanted[0].column):
            problem = f"{os.path.basename(source.path)} has only one column"
            raise InputError(problem, "Give this dim a `file` of its own.", key=f"{wanted.key}.column")
