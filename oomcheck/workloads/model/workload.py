"""The job that a `model` config describes, as a workload."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from oomcheck.analysis.case import Case
from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.replay.sequence import Stage, Stop
from oomcheck.analysis.replay.size_slots import Lean
from oomcheck.analysis.schedule.batch_peaks import estimate_peaks
from oomcheck.analysis.schedule.batch_table import BatchTable
from oomcheck.analysis.schedule.run import ScheduledRun
from oomcheck.analysis.schedule.table_run import TableRun, highest_peak
from oomcheck.analysis.schedule.trace_coverage import Coverage, heaviest, sharpen, volume
from oomcheck.analysis.workload import full_room
from oomcheck.config.limits import MAX_BATCH_SIZE
from oomcheck.config.settings import Settings
from oomcheck.data import Chance, chance_of_failure
from oomcheck.gpus import other_ranks_of
from oomcheck.guesses import Guess
from oomcheck.result import Run
from oomcheck.trace.evaluate import Columns, as_columns, shape_at, take
from oomcheck.trace.symbols import Shape
from oomcheck.workloads.configured import ConfiguredWorkload
from oomcheck.workloads.model.assumed_loop import assumed_loop
from oomcheck.workloads.model.batches import Datasets, make_table, world_size
from oomcheck.workloads.study import Study


class ModelWorkload(ConfiguredWorkload):
    def __init__(self, study: Study, settings: Settings, datasets: Datasets | None = None) -> None:
        """`datasets` stands in for the files that the settings name."""
        super().__init__(study, settings, other_ranks_of(settings.distributed), {})
        self.datasets = datasets or _datasets(study, settings)

    def changed(self, datasets: Datasets | None = None, **sections: object) -> "ModelWorkload":
        """The same job with other data, or with other values for the config's top-level keys."""
        return ModelWorkload(self.study, self.settings.model_copy(update=sections), datasets or self.datasets)

    def with_batch_size(self, size: int) -> "ModelWorkload":
        return self.changed(batch_size=size)

    @cached_property
    def start(self) -> TableRun:
        """The job's first updates, laid over all its batches. For a steady job, that is the run."""
        return TableRun(self._table, self.trace_at, self.scratch(), lambda: self.rooms)

    @property
    def is_steady(self) -> bool:
        return all(traced.trace.is_steady for traced in self.start.traces)

    @cached_property
    def run(self) -> ScheduledRun:
        if self.is_steady:
            return self.start
        # A cached check imports only what it needs.
        from oomcheck.analysis.schedule.rehearsed_run import RehearsedRun, listed_run

        whole = self.traces.rehearsed(self.settings, self.gpu, listed_run(self.start))
        return RehearsedRun(self.start, whole, self.scratch(), self.rooms)

    def sharpened(self) -> "ModelWorkload | None":
        if not (self.is_steady and self.start.coverage.rounded.any()):
            return None
        other = self.changed()
        coverage = sharpen(self.start.coverage, self._table.shapes, self.trace_at, self._overflows)
        other.start = TableRun(self._table, self.trace_at, self.scratch(), lambda: self.rooms, coverage)
        return other

    def _overflows(self, coverage: Coverage) -> np.ndarray:
        peaks = coverage.compute(lambda traced, shapes: traced.peaks_over(shapes, self.scratch(), elastic=False))
        return peaks > self.rooms[0]

    def estimate(self) -> float:
        table, traced = self._table, self.trace_at(self._heaviest_shape)
        if not traced.trace.is_steady:
            return self.run.highest_peak
        held = np.where(traced.holds_over(table.shapes), 0, -1)
        coverage = Coverage(table.shapes, [traced], held, np.zeros(len(held), bool), [])
        peaks = estimate_peaks(table, coverage, self.scratch(Lean.HIGH))
        return highest_peak(table, peaks)

    def anticipate(self) -> None:
        """Starts on the trace that `estimate` needs."""
        self.traces.anticipate(self.settings, self.gpu, self._heaviest_shape)

    def describe(self, replayed_steps: int) -> Run:
        settings, samples, trace = self.settings, self.datasets.training, self.run.traces[0].trace
        return Run(
            batch_size=settings.batch_size,
            samples=len(samples) if samples else None,
            epochs=self.epochs or 1,
            steps=self.run.steps,
            replayed_steps=replayed_steps,
            sampler=settings.data.sampler if settings.data else None,
            world_size=settings.distributed.world_size if settings.distributed else 1,
            precision=settings.training.precision,
            parameters=trace.parameters,
            trainable_parameters=trace.trainable_parameters,
        )

    def loop_summary(self, weights: str) -> list[str]:
        return [*assumed_loop(self.settings, weights), *super().loop_summary(weights)]

    @property
    def batch_size(self) -> int:
        return self.settings.batch_size

    @property
    def largest_batch_size(self) -> int:
        return min(len(self.datasets.training), MAX_BATCH_SIZE) if self.datasets.training else MAX_BATCH_SIZE

    @property
    def epochs(self) -> int | None:
        return self.settings.data.epochs if self.settings.data else None

    @property
    def guesses(self) -> list[Guess]:
        return [*super().guesses, *(doubt for samples in self.datasets if samples for doubt in samples.doubts)]

    def at_least(self) -> "ModelWorkload":
        return self.changed(least_sizes=True)

    @property
    def lengths(self) -> Mapping[str, np.ndarray]:
        return self.datasets.training.lengths if self.datasets.training else {}

    def chance_of_failure(self, stop: Stop | None, *, certain: bool) -> Chance | None:
        """The chance that a random order meets a batch that is too large.

        A batch is taken to fail if its peak passes the card, or is as high as that of the one that did fail.
        """
        data, samples = self.settings.data, self.datasets.training
        if not (data and samples and len(self._table.training.worst_rows)):
            return None
        if stop is None:
            return Chance(0.0, 0.0, 0)
        if stop.where.kind is Stage.SETUP or certain:
            return Chance(1.0, 1.0, 0)
        if stop.where.kind is Stage.EVALUATION or not self.is_steady:
            return None
        record = stop.record
        failed_trace = record.prepared.traced
        assert isinstance(failed_trace, EstimatedTrace)
        failed = failed_trace.peaks_over(as_columns([record.shape]), self.scratch(), elastic=False)[0]
        limit = min(self.usable(full_room(self.gpu)) + 1, failed)
        least_volume = volume(self.start.coverage.shapes)[self.start.peaks.training >= limit].min(initial=np.inf)

        def fails(shapes: Columns) -> np.ndarray:
            failing = volume(shapes) >= least_volume
            for traced in self.run.traces:
                if len(rows := np.flatnonzero(traced.holds_over(shapes))):
                    failing[rows] = traced.peaks_over(take(shapes, rows), self.scratch(), elastic=False) >= limit
            return np.asarray(failing)

        settings = self.settings
        chance = chance_of_failure(
            samples,
            data,
            settings.batch_size,
            fails,
            world_size(settings),
            settings.training.max_steps,
            settings.training.gradient_accumulation,
        )
        seen = 1 / (chance.trials + 1) if stop.where.in_run else 0
        return chance._replace(estimate=max(chance.estimate, seen))

    @cached_property
    def _table(self) -> BatchTable:
        return make_table(self.settings, self.datasets)

    @property
    def _heaviest_shape(self) -> Shape:
        table = self._table
        rows = np.concatenate([table.training.rows, table.training.worst_rows])
        return shape_at(table.shapes, heaviest(table.shapes, rows))


ModelCase = Case[ModelWorkload]


def _datasets(study: Study, settings: Settings) -> Datasets:
    training = study.samples(settings.dims, settings.data, "")
    if (evaluation := settings.evaluation) is None:
        return Datasets(training, None)
    dims = {**settings.dims, **evaluation.dims}
    return Datasets(training, study.samples(dims, evaluation.data or settings.data, "evaluation."))
