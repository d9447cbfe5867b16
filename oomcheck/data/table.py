"""Reads length files into columns of numbers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oomcheck.config.limits import MAX_ROWS
from oomcheck.config.paths import expand_pattern
from oomcheck.config.settings import DataSettings
from oomcheck.data.ids import Ids
from oomcheck.data.measures import measure_for
from oomcheck.data.readers.detect import read_chunks
from oomcheck.data.readers.length_file import LengthFile, Wanted
from oomcheck.errors import InputError
from oomcheck.guesses import Guess


@dataclass(frozen=True)
class Table:
    count: int
    columns: dict[str, np.ndarray]
    """By the config key of the dim that asked."""
    ids: Sequence[str]
    notes: list[str]
    doubts: list[Guess]


def read_table(files: Sequence[str], wanted: Sequence[Wanted], data: DataSettings, key: str) -> Table:
    """The rows of all the files, one file after another. `key` is the config section that names them."""
    try:
        paths = [path for pattern in files for path in expand_pattern(pattern)]
    except InputError as error:
        raise InputError(error.problem, error.remedy, key=f"{key}.file") from None
    parts: dict[str, list[np.ndarray]] = {column.key: [] for column in wanted}
    ids, notes, doubts = Ids(), [], []
    for path in paths:
        source = LengthFile(path, wanted, data, key)
        measures = {dim: measure_for(source, dim) for dim in parts}
        try:
            for chunk in read_chunks(source):
                for dim, measure in measures.items():
                    parts[dim].append(measure(chunk))
                source.rows_read += len(chunk.ids)
                ids.extend(chunk.ids)
                if len(ids) > MAX_ROWS:
                    raise source.error(f"there are more than {MAX_ROWS:,} rows", "Keep the longest, and some others.")
        except OSError as error:
            raise source.error(f"cannot read it: {error.strerror or error}", "Check the file.") from None
        notes += source.notes
        doubts += source.doubts
    if not len(ids):
        raise InputError("there are no samples in it", "Give a file with a row for each sample.", file=paths[0])
    columns = {dim: np.concatenate(part) for dim, part in parts.items()}
    for column in wanted:
        if not columns[column.key].any():
            problem = f"`{column.column}` is empty or 0 in every row"
            raise InputError(problem, "Name the column that holds the lengths.", file=paths[0])
    return Table(len(ids), columns, ids, list(dict.fromkeys(notes)), list(dict.fromkeys(doubts)))


def join_by_id(table: Table, other: Table, key: str) -> Table:
    """`table` with the columns of `other`. Rows are matched by id, or by place if either has no ids."""
    notes = []
    if not (table.ids[0] and other.ids[0]):
        if table.count != other.count:
            problem = f"it has {other.count:,} rows, `data.file` has {table.count:,}, and there are no ids to match"
            raise InputError(problem, "Give both files the same rows, or an id column.", key=key)
        rows = np.arange(table.count)
        notes.append(f"`{key}` was matched to `data.file` row by row, since one of them has no ids.")
    else:
        rows = _matching_rows(list(table.ids), list(other.ids), key)
    columns = {name: column[rows] for name, column in other.columns.items()}
    notes = [*table.notes, *other.notes, *notes]
    return Table(table.count, table.columns | columns, table.ids, notes, [*table.doubts, *other.doubts])


def _matching_rows(ids: list[str], others: list[str], key: str) -> np.ndarray:
    """For each of `ids`, its row in `others`. If the first is not there, folders and suffixes are ignored."""
    if ids == others:
        return np.arange(len(ids))
    if ids[0] not in others:
        ids, others = ([os.path.splitext(os.path.basename(name))[0] for name in names] for names in (ids, others))
    row_of: dict[str, int] = {}
    for row, name in enumerate(others):
        if row_of.setdefault(name, row) != row:
            raise InputError(f"the id {name!r} is in it twice", "Keep one row for each id.", key=key)
    try:
        return np.array([row_of[name] for name in ids])
    except KeyError as missing:
        remedy = "Every sample of `data.file` needs one. If the ids are in another column, set `data.id_column`."
        raise InputError(f"it has no row for the sample {missing}", remedy, key=key) from None
