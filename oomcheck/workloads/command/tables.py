"""The shapes of a script's batches, where they are not those of the survey: at another batch size, or from a file."""

from collections.abc import Collection

import numpy as np

from oomcheck.analysis.schedule.script_run import ShapeTable
from oomcheck.config.settings import DataSettings
from oomcheck.data import Samples, make_batches, worst_possible
from oomcheck.errors import InputError
from oomcheck.trace.evaluate import Columns
from oomcheck.trace.symbols import BATCH, dims_of


def at_batch_size(given: ShapeTable, size: int, totals: Collection[str]) -> ShapeTable:
    """The table at another batch size, with as many batches as before.

    Each batch gets the longest lengths of the batches whose samples it would hold. In the dims that are `totals`,
    the further samples add their share to that.
    """
    table, listed = given
    own = int(table[BATCH].max())
    span = -(-size // own)
    changed = {**table, BATCH: np.full(len(table[BATCH]), size)}
    rest = int(table[BATCH][:listed].sum()) - size
    if 0 < rest < size and table[BATCH][listed - 1] < own:  # one full batch, and no `drop_last`
        changed[BATCH][1:listed] = max(rest, min(table[BATCH][listed - 1], 2))
    for name in dims_of(table) if span > 1 else ():
        starts = np.arange(0, listed, span)
        longest = np.repeat(np.maximum.reduceat(table[name][:listed], starts), span)[:listed]
        changed[name] = np.concatenate([longest, table[name][listed:]])
        if name in totals:
            usual = np.add.reduceat(table[name][:listed], starts) / np.diff([*starts, listed])
            shares = np.concatenate([np.repeat(usual, span)[:listed], table[name][listed:]])
            changed[name] += np.ceil(shares * (size - own) / own).astype(np.int64)
    return ShapeTable(changed, listed)


def cut(given: ShapeTable, dim: str, most: int) -> ShapeTable:
    shapes = {name: np.minimum(column, most) if name == dim else column for name, column in given.shapes.items()}
    return ShapeTable(shapes, given.listed)


def from_file(table: Columns, samples: Samples, data: DataSettings, ranks: int) -> ShapeTable:
    """A table like the survey's, made from a length file's samples. Dims are matched in order."""
    surveyed, given, size = dims_of(table), list(samples.lengths), int(table[BATCH].max())
    if len(surveyed) != len(given):
        problem = f"{len(given)} of these vary, and {len(surveyed)} sizes of the script's batches do"
        raise InputError(
            problem, "Give one dim with a column for each, in the order of the batch's tensors.", key="dims"
        )
    batches = make_batches(samples, data.model_copy(update={"epochs": 1}), size, ranks, None)
    worst = worst_possible(samples, data, size, ranks)
    own = {name: column[::ranks] for name, column in batches.shapes.items()}
    misses_some = ranks > 1 or len(table[BATCH]) < len(own[BATCH])  # the script may be checked on a small sample
    others = [worst.shapes] if worst else [batches.shapes] if misses_some else []
    joined = {name: np.concatenate([column, *(each[name] for each in others)]) for name, column in own.items()}
    made = {BATCH: joined[BATCH], **{name: joined[dim] for name, dim in zip(surveyed, given, strict=True)}}
    return ShapeTable(made, len(own[BATCH]))
