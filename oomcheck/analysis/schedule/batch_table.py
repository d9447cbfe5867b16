"""The batches of a run, of its evaluation and of other orders, as rows of one table of shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from oomcheck.analysis.replay.sequence import RunPosition
from oomcheck.config.settings import DataSettings, DimSettings, Settings, TrainingSettings
from oomcheck.data import Batches, Candidates, Samples, make_batches, worst_possible
from oomcheck.errors import InputError
from oomcheck.trace.evaluate import Columns, as_columns, distinct

UPDATES_WITHOUT_DATA = 3
HORIZON = 1_000_000
"""The most steps that a run without data is followed for."""


class Datasets(NamedTuple):
    training: Samples | None
    evaluation: Samples | None
    """Without `evaluation.data`, the training data in the evaluation's dims."""


@dataclass(frozen=True, eq=False)
class BatchRows:
    """The batches that one data set gives."""

    rows: np.ndarray
    worst_rows: np.ndarray
    """The heaviest that another order could make."""
    batches: Batches | None
    worst: Candidates | None


@dataclass(frozen=True, eq=False)
class BatchTable:
    shapes: Columns
    """All different."""
    training: BatchRows
    evaluation: BatchRows | None
    ranks: int
    epoch: np.ndarray
    """With `step`, one for each step of a rank."""
    step: np.ndarray
    run_steps: int
    """More than there are in `step` when the run is too long to list."""
    assumptions: tuple[str, ...]

    def rows_of(self, rank: int) -> np.ndarray:
        return self.training.rows[rank :: self.ranks]

    def lasting(self, steps: int) -> "BatchTable":
        """A run without data, taken further."""
        training = replace(self.training, rows=np.full(steps, self.training.rows[0]))
        return replace(self, training=training, epoch=np.ones(steps, int), step=np.arange(steps) + 1, run_steps=steps)

    def locate(self, where: RunPosition) -> tuple[int | None, int | None]:
        """The epoch and the step within it."""
        if where.kind == "setup":
            return 0, 0
        if where.position is None:
            return None, None
        return int(self.epoch[where.position]), int(self.step[where.position])

    def sample_ids(self, where: RunPosition) -> list[str]:
        source = {"training": self.training, "evaluation": self.evaluation}.get(where.kind)
        if source is None or source.batches is None:
            return []
        if where.position is None:
            return source.worst.sample_ids(where.batch) if source.worst and where.batch >= 0 else []
        row = where.batch if where.kind == "evaluation" else where.position * self.ranks + where.rank
        return source.batches.sample_ids(row)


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
        shapes, sources[0], sources[1] if evaluation else None, 1, np.ones(1), np.ones(1), 1, assumptions
    )
    if batches := training.batches:
        ranks = batches.world_size
        epoch, step = batches.epoch[::ranks], batches.step[::ranks]
        return replace(batch_table, ranks=ranks, epoch=epoch, step=step, run_steps=batches.run_steps)
    steps = settings.training.max_steps or UPDATES_WITHOUT_DATA * settings.training.gradient_accumulation
    return replace(batch_table.lasting(min(steps, HORIZON)), run_steps=steps)


def world_size(settings: Settings) -> int:
    return settings.distributed.world_size if settings.distributed else 1


def fixed_shape(batch: int, lengths: Mapping[str, int], padded: Mapping[str, bool] | None = None) -> dict[str, int]:
    """A batch in which every sample has these lengths, but for one that is shorter by 1 in the `padded` dims."""
    shape = {"batch": batch}
    for name, length in lengths.items():
        short = int(bool(padded and padded.get(name)) and batch > 1 and length > 1)
        shape |= {name: length, f"{name}.total": batch * length - short, f"{name}.padded": short}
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
