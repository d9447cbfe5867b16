"""The script that a `command` config runs, as a workload."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from oomcheck.analysis.case import Case
from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.schedule.script_run import ScriptRun, ShapeTable, surveyed_tables
from oomcheck.analysis.schedule.script_steps import StepTrace, steps_of
from oomcheck.config.limits import MAX_BATCH_SIZE
from oomcheck.config.settings import Settings
from oomcheck.errors import InputError
from oomcheck.gpus import OtherRanks
from oomcheck.guesses import Guess, doubt
from oomcheck.result import Loader, Loop, Run
from oomcheck.trace.script import NONE, RehearsedStep, SampleFacts, ScriptTrace
from oomcheck.trace.symbols import BATCH, dims_of
from oomcheck.workloads.command import tables
from oomcheck.workloads.command.seen_loop import seen_loop
from oomcheck.workloads.configured import ConfiguredWorkload
from oomcheck.workloads.study import Study

_steps_of: "WeakKeyDictionary[EstimatedTrace, list[StepTrace]]" = WeakKeyDictionary()


class CommandWorkload(ConfiguredWorkload):
    def __init__(self, study: Study, settings: Settings, resized_to: int | None = None) -> None:
        """With `resized_to`, the trace's symbols are given that batch size, and the script is not run again."""
        self.command = settings.parsed_command()
        super().__init__(study, settings, OtherRanks(), self.command.environment)
        self._cut: tuple[str, int] | None = None
        """A dim of the training batches, and the length that it is cut to."""
        self._resized_to = resized_to or (None if settings.command_takes_batch_size else settings.given_batch_size)

    def learn_ranks(self) -> None:
        """Adds what only the trace tells of the other ranks, which a script may start itself. Raises TraceError."""
        trace = self._whole.trace
        communicators = max(trace.communicators, 1) if self.script.ranks > 1 else 0
        self.other_ranks = OtherRanks(communicators, trace.guests, trace.guest_bytes)
        self.gpu = self.study.gpu(self.settings.gpu, self.other_ranks, self.command.environment)
        if not self.gpu.has(trace.card):  # it has read how much is free
            del self._whole

    def changed(self, resized_to: int | None, **settings: Any) -> "CommandWorkload":
        other = CommandWorkload(self.study, self.settings.model_copy(update=settings), resized_to)
        other.gpu, other.other_ranks = self.gpu, self.other_ranks
        return other

    def with_batch_size(self, size: int) -> "CommandWorkload":
        runs_again = self.settings.command_takes_batch_size and self._resized_to is None
        return self.changed(None, batch_size=size) if runs_again else self.changed(size)

    def resizable(self) -> "CommandWorkload":
        """The same script, with a knob for the batch size that never runs it again."""
        return self.changed(self.batch_size)

    def without_longer(self, dim: str, length: int) -> "CommandWorkload":
        """The job with each batch cut to this length: at least as heavy as the run without its longer samples."""
        other = self.changed(self._resized_to)
        other._cut = dim, length
        return other

    @property
    def training_samples(self) -> SampleFacts | None:
        """The training samples' lengths, or None unless they are known and the steps can be replayed at others."""
        surveys = self._surveys_of(training=True)
        if not surveys or self.settings.data or any(step.about.is_exact and step.trains for _, step, _ in self._fed):
            return None
        samples = self.script.surveys[surveys[0]].samples
        return samples if samples and samples.dim else None

    @cached_property
    def _whole(self) -> EstimatedTrace:
        return self.trace_at({})

    @property
    def script(self) -> ScriptTrace:
        assert self._whole.trace.script
        return self._whole.trace.script

    @property
    def _steps(self) -> list[StepTrace]:
        if self._whole not in _steps_of:
            _steps_of[self._whole] = steps_of(self._whole.trace)
        return _steps_of[self._whole]

    @cached_property
    def _surveyed(self) -> list[ShapeTable]:
        return surveyed_tables(self.script)

    @cached_property
    def _fed(self) -> list[tuple[int, StepTrace, int]]:
        """Each survey, with each step that took its batches and the shape at which it did."""
        entries = (each for each in self.script.timeline if isinstance(each, RehearsedStep) and each.survey != NONE)
        found = dict.fromkeys((each.survey, each.step, each.row) for each in entries)
        return [(survey, self._steps[step], row) for survey, step, row in found]

    def _surveys_of(self, *, training: bool) -> list[int]:
        return list(dict.fromkeys(survey for survey, step, _ in self._fed if step.trains == training))

    def _size_of(self, survey: int) -> int:
        return int(self._surveyed[survey].shapes[BATCH].max())

    @cached_property
    def traced_batch_size(self) -> int:
        if surveys := self._surveys_of(training=True):
            return self._size_of(surveys[0])
        return next(step for step in self._steps if step.trains).about.shapes[BATCH][0]

    def _follows_batch_size(self, survey: int) -> bool:
        """Whether the steps that took this loader's full batches hold at other batch sizes too."""
        size = self._size_of(survey)
        full = {
            step: step.shapes[row] for own, step, row in self._fed if own == survey and step.shapes[row][BATCH] == size
        }
        return all(
            step.about.takes_batch
            and any(step.holds_at({**shape, BATCH: other}) for other in (size + 1, size + 64, 2 * size))
            for step, shape in full.items()
        )

    @property
    def is_resizable(self) -> bool:
        """Whether the trace can be replayed at another batch size, without running the script again."""
        surveys = self._surveys_of(training=True)
        return bool(surveys) and self.loop.trainings == 1 and all(map(self._follows_batch_size, surveys))

    @cached_property
    def _resized(self) -> list[int]:
        """The surveys that take the new batch size.

        They are the training loaders, and any evaluation's whose batch size is the same, and so most likely the same
        setting.
        """
        if self._resized_to in (None, self.traced_batch_size):
            return []
        if not self.is_resizable:
            remedy = "Put {batch_size} in the command, where the script takes its batch size."
            raise InputError("this script's trace holds at its own batch size alone", remedy, key="batch_size")
        alike = [each for each in self._surveys_of(training=False) if self._size_of(each) == self.traced_batch_size]
        return [*self._surveys_of(training=True), *filter(self._follows_batch_size, alike)]

    def peak_if_evaluation_follows(self) -> float:
        """About the peak of the evaluations that keep their batch size here, if that grew as the training's has."""
        unchanged = set(self._surveys_of(training=False)).difference(self._resized)
        return self.run.scaled_peak(unchanged, self.batch_size / self.traced_batch_size)

    @cached_property
    def _changed(self) -> dict[int, ShapeTable]:
        """The tables that a length file or another batch size replaces."""
        changed = {}
        data, samples = self.settings.data, self.study.samples(self.settings.dims, self.settings.data, "")
        if data and samples:
            for survey in self._surveys_of(training=True):
                changed[survey] = tables.from_file(self._surveyed[survey].shapes, samples, data, self.script.ranks)
        for survey in self._resized:
            table, totals = changed.get(survey, self._surveyed[survey]), self.script.surveys[survey].totals
            changed[survey] = tables.at_batch_size(table, self.batch_size, totals)
        if self._cut:
            for survey in self._surveys_of(training=True):
                changed[survey] = tables.cut(changed.get(survey, self._surveyed[survey]), *self._cut)
        return changed

    @cached_property
    def run(self) -> ScriptRun:
        return ScriptRun(self.script, self._steps, self._changed, self.scratch(), self.rooms)

    def estimate(self) -> float:
        return self.run.highest_peak

    @property
    def guesses(self) -> list[Guess]:
        self.run.other_orders  # noqa: B018 (it may meet further shapes)
        beyond = doubt(
            "Some batches are larger than any that was traced, and the script's code holds at those shapes alone.",
            "Write `{batch_size}` in the command, so that the script runs at each size.",
            key="command",
        )
        guesses = [*self._whole.trace.guesses, *super().guesses]
        if self.run.beyond:
            guesses.append(beyond)
        return guesses

    def at_least(self) -> "CommandWorkload":
        return self.changed(self._resized_to, least_sizes=True)

    @cached_property
    def loop(self) -> Loop:
        seen = self.script.loop
        return Loop(**{**seen, "loaders": [Loader(**each) for each in seen["loaders"]]})

    def loop_summary(self, weights: str) -> list[str]:
        return [*seen_loop(self.loop, self._resized_to if self._resized else None), *super().loop_summary(weights)]

    def describe(self, replayed_steps: int) -> Run:
        training = next((each for each in self.loop.loaders if each.role == "training"), None)
        trace = self._whole.trace
        return Run(
            batch_size=self.batch_size,
            samples=training.samples if training else None,
            epochs=self.epochs or 1,
            steps=self.run.steps,
            replayed_steps=replayed_steps,
            sampler=None if training is None else "shuffled" if training.shuffled else "sequential",
            world_size=self.script.ranks,
            precision=self.loop.precision,
            parameters=trace.parameters,
            trainable_parameters=trace.trainable_parameters,
        )

    @property
    def batch_size(self) -> int:
        return self._resized_to or self.settings.given_batch_size or self.traced_batch_size

    @property
    def longest(self) -> int:
        """The largest size that varies in its training batches, or 0."""
        return max((int(column.max()) for column in self.lengths.values()), default=0)

    @property
    def largest_batch_size(self) -> int:
        samples = next((each.samples for each in self.loop.loaders if each.role == "training"), None)
        return min(samples or MAX_BATCH_SIZE, MAX_BATCH_SIZE)

    @property
    def epochs(self) -> int | None:
        return self.loop.epochs

    @property
    def lengths(self) -> Mapping[str, np.ndarray]:
        for survey in self._surveys_of(training=True):
            shapes, listed = self._changed.get(survey, self._surveyed[survey])
            return {name: shapes[name][:listed] for name in dims_of(shapes)}
        return {}


CommandCase = Case[CommandWorkload]
