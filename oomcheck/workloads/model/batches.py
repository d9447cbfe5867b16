"""Forms the batches that a config describes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from oomcheck.analysis.schedule.batch_table import BatchRows, BatchTable
from oomcheck.config.settings import DataSettings, DimSettings, Settings, TrainingSettings
from oomcheck.data import Batches, Candidates, Samples, make_batches, worst_possible
from oomcheck.errors import InputError
from oomcheck.trace.evaluate import Columns, as_columns, distinct
from oomcheck.trace.schedule import HORIZON
from oomcheck.trace.symbols import Suffix

UPDATES_WITHOUT_DATA = 3


class Datasets(NamedTuple):
    training: Samples | None
    evaluation: Samples | None
    """The evaluation's samples. Without `evaluation.data`, they are the training data in the evaluation's dims."""


class _Formed(NamedTuple):
    shapes: Columns
    batches: Batches | None = None
    worst: Candidates | None = None
    assumptions: tuple[str, ...] = ()


def make_table(settings: Settings, datasets: Datasets) -> BatchTable:
    training, evaluation = _training(settings, datasets.training), _evaluation(settings, datasets.evaluation)
    formed = [training, evaluation] if evaluation else [training]
    tables = [table for part in formed for table in (part.shapes, part.worst.shapes if part.worst else None)]
    given = [table for table in tables if table]
    shapes, index = distinct({name: np.concatenate([table[name] for table in given]) for name in training.shapes})
    rows = np.split(index, np.cumsum([len(table["batch"]) if table else 0 for table in tables])[:-1])
    sources = [BatchRows(rows[2 * at], rows[2 * at + 1], part.batches, part.worst) for at, part in enumerate(formed)]
    assumptions = tuple(sentence for part in formed for sentence in part.assumptions)
    batch_table = BatchTable(
        shapes,
        sources[0],
        sources[1] if evaluation else None,
        1,
        np.ones(1),
        np.ones(1),
        1,
        assumptions,
        settings.training.gradient_accumulation,
        settings.evaluation.every if settings.evaluation else None,
        endless=settings.data is None and settings.training.max_steps is None,
    )
    if batches := training.batches:
        ranks = batches.world_size
        epoch, step = batches.epoch[::ranks], batches.step[::ranks]
        return replace(batch_table, ranks=ranks, epoch=epoch, step=step, run_steps=batches.run_steps)
    steps = settings.training.max_steps or UPDATES_WITHOUT_DATA * settings.training.gradient_accumulation
    return replace(batch_table.lasting(min(steps, HORIZON)), run_steps=steps)


def world_size(settings: Settings) -> int:
    """The ranks that get batches of their own."""
    return settings.distributed.data_shards if settings.distributed else 1


def fixed_shape(batch: int, lengths: Mapping[str, int], padded: Mapping[str, bool] | None = None) -> dict[str, int]:
    """A batch in which every sample has these lengths, but for one that is shorter by 1 in the `padded` dims."""
    shape = {"batch": batch}
    for name, length in lengths.items():
        short = int(bool(padded and padded.get(name)) and batch > 1 and length > 1)
        shape |= {name: length, Suffix.TOTAL.of(name): batch * length - short, Suffix.PADDED.of(name): short}
    return shape


def longest_shape(batch: int, samples: Samples) -> dict[str, int]:
    tops = {name: int(samples.padded(name, column.max())) for name, column in samples.lengths.items()}
    lengths = {**samples.fixed, **tops}
    return fixed_shape(batch, {name: lengths[name] for name in samples.dims}, dict.fromkeys(tops, True))


def _training(settings: Settings, samples: Samples | None) -> _Formed:
    if settings.data is None or samples is None:
        return _Formed(as_columns([fixed_shape(settings.batch_size, _numbers(settings.dims))]))
    return _from_data(samples, settings.data, settings.batch_size, world_size(settings), settings.training)


def _evaluation(settings: Settings, samples: Samples | None) -> _Formed | None:
    evaluation = settings.evaluation
    if evaluation is None:
        return None
    size = evaluation.batch_size or settings.batch_size
    if evaluation.data and samples:
        try:
            return _from_data(samples, evaluation.data.model_copy(update={"epochs": 1}), size, 1, TrainingSettings())
        except InputError as error:
            error.key = error.key and f"evaluation.{error.key}"
            raise
    notes: tuple[str, ...] = ()
    if samples and samples.lengths:
        shape = longest_shape(size, samples)
        notes = ("The evaluation has no data of its own, so its batches are as long as the longest training sample.",)
    else:
        shape = fixed_shape(size, _numbers({**settings.dims, **evaluation.dims}))
    count = min(evaluation.steps, HORIZON)
    return _Formed({name: np.full(count, value) for name, value in shape.items()}, assumptions=notes)


def _from_data(samples: Samples, data: DataSettings, size: int, ranks: int, training: TrainingSettings) -> _Formed:
    batches = make_batches(samples, data, size, ranks, training.max_steps, accumulation=training.gradient_accumulation)
    worst = worst_possible(samples, data, size, ranks)
    notes = (*samples.assumptions, *batches.assumptions, *(worst.assumptions if worst else ()))
    return _Formed(batches.shapes, batches, worst, notes)


def _numbers(dims: Mapping[str, int | DimSettings]) -> dict[str, int]:
    return {name: dim for name, dim in dims.items() if isinstance(dim, int)}
