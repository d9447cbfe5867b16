"""Reads length files into columns of numbers."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oomcheck.config.settings import DataSettings
from oomcheck.data.wanted import Wanted
from oomcheck.errors import InputError


@dataclass(frozen=True)
class Table:
    count: int
    columns: dict[str, np.ndarray]
    ids: Sequence[str]
    notes: list[str]


def read_table(files: Sequence[str], wanted: Sequence[Wanted], data: DataSettings, key: str) -> Table:
    rows: list[dict[str, str]] = []
    for path in files:
        with open(path, newline="") as file:
            rows += csv.DictReader(file, delimiter="\t" if path.endswith(".tsv") else ",")
    columns = {column.key: np.array([row[column.column] for row in rows], float) for column in wanted}
    return Table(len(rows), columns, [row.get("id", "") for row in rows], [])


def join_by_id(table: Table, other: Table, key: str) -> Table:
    raise InputError("a dim cannot have a file of its own", "Put the column in `data.file`.", key=key)
