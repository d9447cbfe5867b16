"""Reads the columns that the dims name, and turns them into lengths."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from oomcheck.config.limits import MAX_LENGTH
from oomcheck.config.settings import DataSettings, DimSettings
from oomcheck.data.permutation import TorchGenerator
from oomcheck.data.plausibility import unit_doubt
from oomcheck.data.readers.length_file import Wanted
from oomcheck.data.samples import Samples
from oomcheck.errors import InputError

if TYPE_CHECKING:
    from oomcheck.data.table import Table

Tables = dict[str, "Table"]
_LAYOUT_KEYS = ("delimiter", "header", "quoting")


class _Request(NamedTuple):
    files: tuple[str, ...]
    columns: list[Wanted]
    reading: DataSettings
    """Only the keys that say how to read the files."""


def load_samples(
    dims: Mapping[str, int | DimSettings], data: DataSettings, prefix: str = "", tables: Tables | None = None
) -> Samples:
    """The lengths of every sample. For an evaluation, pass the merged dims and `prefix="evaluation."`.

    Calls that share `tables` read the same columns only once, however they scale, cut or drop them.

    Raises InputError with the file and line of a bad row, or with the config key at fault.
    """
    varying = {name: dim for name, dim in dims.items() if isinstance(dim, DimSettings)}
    fixed = {name: dim for name, dim in dims.items() if isinstance(dim, int)}
    table = _read(varying, data, prefix, {} if tables is None else tables)
    notes, doubts, lengths, values = list(table.notes), list(table.doubts), {}, []
    keep = np.ones(table.count, bool)
    for name, dim in varying.items():
        key = f"{prefix}dims.{name}"
        column = table.columns[key] if dim.columns else _made_up(dim, table.count, data.seed)
        if not dim.columns:
            notes.append(f"The lengths of `{name}` are made up to match its minimum, median and maximum.")
        elif doubt := unit_doubt(name, dim, column):
            doubts.append(doubt)
        if len(dim.columns) - len(dim.longest_of[1:]) > 1 and not dim.add:
            notes.append(f"`{name}` adds up its columns. What a template puts around them is not counted; set `add`.")
        within = _rounded_up(column, dim.scale) + dim.add <= (dim.drop_above or np.inf)
        if not within.all():
            notes.append(f"{(~within).sum():,} of {table.count:,} samples are dropped: `{name}` > {dim.drop_above:,}.")
        if not (keep := keep & within).any():
            raise InputError("every sample is dropped", "Raise it: it counts after `scale`.", key=f"{key}.drop_above")
        lengths[name] = _lengths(np.where(within, column, 0), dim, key)
        values.append(np.minimum(column, max(dim.truncate_to - dim.add, 1) / dim.scale) if dim.truncate_to else column)
    return Samples(
        dims=tuple(dims),
        fixed=fixed,
        lengths=lengths,
        multiples={name: dim.multiple_of for name, dim in varying.items()},
        values=values[0] if values else np.full(table.count, float(next(iter(fixed.values()), 1))),
        rows=np.arange(table.count),
        names=table.ids,
        assumptions=tuple(notes),
        doubts=tuple(doubts),
    ).select(keep)


def _read(dims: Mapping[str, DimSettings], data: DataSettings, prefix: str, tables: Tables) -> "Table":
    """The table of every column that the dims name, joined across their files. It is kept in `tables` for reuse."""
    from oomcheck.data.table import Table, join_by_id, read_table  # a job without data needs none of the readers

    if not data.file:
        return Table(data.count or 0, {}, (), [], [])
    requests = _requests(dims, data, prefix)
    key = repr(list(requests.values()))
    if key not in tables:
        main, *others = requests.values()
        table = read_table(main.files, main.columns, main.reading, f"{prefix}data")
        for files, columns, reading in others:
            table = join_by_id(table, read_table(files, columns, reading, columns[0].key), f"{columns[0].key}.file")
        tables[key] = table
    return tables[key]


def _requests(dims: Mapping[str, DimSettings], data: DataSettings, prefix: str) -> dict[object, _Request]:
    """What to read from `data.file`, and then from each other file that a dim names."""
    own = _as_tuple(data.file or ())
    reading = DataSettings(**data.model_dump(include={"format", "id_column", "sample_rate", *_LAYOUT_KEYS}))
    requests: dict[object, _Request] = {(own, None, None, None): _Request(own, [], reading)}
    for name, dim in dims.items():
        files, layout = _as_tuple(dim.file or own), dim.model_dump(include=set(_LAYOUT_KEYS))
        fresh = _Request(files, [], DataSettings(sample_rate=data.sample_rate, **layout))
        requests.setdefault((files, *layout.values()), fresh).columns.extend(
            Wanted(column, f"{prefix}dims.{name}", dim.measure, dim.tokenizer, column in dim.longest_of, dim.add > 0)
            for column in dim.columns
        )
    return requests


def _as_tuple(files: str | Sequence[str]) -> tuple[str, ...]:
    return (files,) if isinstance(files, str) else tuple(files)


def _rounded_up(values: np.ndarray, scale: float) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(np.ceil(np.round(values * scale, 6)))


def _lengths(column: np.ndarray, dim: DimSettings, key: str) -> np.ndarray:
    """A column's lengths after the dim's `scale`, `stretch`, `add` and `truncate_to`.

    An empty sample counts as 1, since it takes a place in a batch.
    """
    lengths = np.clip(_rounded_up(column, dim.scale * dim.stretch) + dim.add, 1, dim.truncate_to or np.inf)
    if lengths.max() > MAX_LENGTH:
        problem = f"row {lengths.argmax() + 1:,} has the length {lengths.max():.4g}, above {MAX_LENGTH:,}"
        raise InputError(problem, "Check the column and `scale`.", key=key)
    return np.asarray(lengths, np.int64)


def _made_up(dim: DimSettings, count: int, seed: int) -> np.ndarray:
    """Evenly spaced quantiles of a log-normal curve on each side of the median, in a seeded order."""
    low, median, high = np.log([dim.min or 1, dim.median or 1, dim.max or 1])
    if count == 1:
        return np.array([dim.max], float)
    shares = np.linspace(0.001, 0.999, 999)
    scores = np.array([NormalDist().inv_cdf(share) for share in shares])
    spread = np.interp(np.linspace(shares[0], shares[-1], count), shares, scores / scores[-1])
    values = np.exp(median + spread * np.where(spread < 0, median - low, high - median))
    values[[0, -1]] = dim.min, dim.max
    # Not the seed itself, which would tie the lengths to the order of the first epoch.
    return np.asarray(values[TorchGenerator(seed + 2**31).randperm(count)])
