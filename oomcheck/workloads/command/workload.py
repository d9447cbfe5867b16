"""The script that a `command` config runs, as a workload."""

from collections.abc import Mapping
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from oomcheck.analysis.case import Case
from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.schedule.script_run import ScriptRun
from oomcheck.analysis.schedule.script_steps import StepTrace
from oomcheck.command import command_of
from oomcheck.config.limits import MAX_BATCH_SIZE
from oomcheck.config.settings import Settings
from oomcheck.errors import InputError
from oomcheck.gpus import OtherRanks
from oomcheck.guesses import Guess, doubt
from oomcheck.result import Loader, Loop, Run
from oomcheck.trace.evaluate import Columns
from oomcheck.trace.script import NONE, ScriptTrace
from oomcheck.trace.symbols import BATCH, dims_of
from oomcheck.workloads.command import tables
from oomcheck.workloads.command.seen_loop import seen_loop
from oomcheck.workloads.configured import ConfiguredWorkload
from oomcheck.workloads.study import Study

_steps_of: "WeakKeyDictionary[EstimatedTrace, list[StepTrace]]" = WeakKeyDictionary()


class CommandWorkload(ConfiguredWorkload):
    def __init__(self, study: Study, settings: Settings, resized_to: int | None = None) -> None:
        """With `resized_to`, the trace's symbols are given that batch size, and the script is not run again."""
        self.command = command_of(settings)
        super().__init__(study, settings, OtherRanks(int(self.command.ranks > 1)), self.command.environment)
        self._resized_to = resized_to or (None if settings.command_takes_batch_size else settings.given_batch_size)

    def learn_ranks(self) -> None:
        """Adds what only the trace tells of the other ranks, which a script may start itself. Raises TraceError."""
        trace = self._whole.trace
        communicators = max(trace.communicators, 1) if self.script.ranks > 1 else 0
        self.other_ranks = OtherRanks(communicators, trace.guests, trace.guest_bytes)
        self.gpu = self.study.gpu(self.settings.gpu, self.other_ranks, self.command.environment)
        if not self.gpu.has(trace.card):  # it has read how much is free
            del self._whole

    def with_batch_size(self, size: int) -> "CommandWorkload":
        if self.settings.command_takes_batch_size and self._resized_to is None:
            other = CommandWorkload(self.study, self.settings.model_copy(update={"batch_size": size}))
        else:
            other = CommandWorkload(self.study, self.settings, size)
        other.gpu, other.other_ranks = self.gpu, self.other_ranks
        return other

    def resizable(self) -> "CommandWorkload":
        """The same script, with a knob for the batch size that never runs it again."""
        other = CommandWorkload(self.study, self.settings, self.batch_size)
        other.gpu, other.other_ranks = self.gpu, self.other_ranks
        return other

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
            _steps_of[self._whole] = [StepTrace(self._whole.trace, index) for index in range(len(self.script.steps))]
        return _steps_of[self._whole]

    @cached_property
    def _surveyed(self) -> list[Columns]:
        return [
            {name: np.array(column, np.int64) for name, column in each.shapes.items()} for each in self.script.surveys
        ]

    def _surveys_of(self, *, training: bool) -> list[int]:
        return list(
            dict.fromkeys(
                step.about.survey for step in self._steps[1:] if step.trains == training and step.about.survey != NONE
            )
        )

    @cached_property
    def traced_batch_size(self) -> int:
        if surveys := self._surveys_of(training=True):
            return int(self._surveyed[surveys[0]][BATCH].max())
        return self._steps[0].about.example[BATCH]

    def _follows_batch_size(self, survey: int) -> bool:
        """Whether the steps that took this loader's full batches hold at other batch sizes too."""
        size = int(self._surveyed[survey][BATCH].max())
        steps = [step for step in self._steps if step.about.survey == survey and step.about.example[BATCH] == size]
        return all(
            not step.about.reads_content
            and any(step.holds_at({**step.about.example, BATCH: other}) for other in (size + 1, size + 64, 2 * size))
            for step in steps
        )

    @property
    def is_resizable(self) -> bool:
        surveys = self._surveys_of(training=True)
        return bool(surveys) and all(map(self._follows_batch_size, surveys))

    @cached_property
    def _resized(self) -> list[int]:
        """The training loader, and an evaluation's whose batch size is the same, and so most likely the same
        setting.
        """
        if self._resized_to in (None, self.traced_batch_size):
            return []
        if not self.is_resizable:
            remedy = "Put {batch_size} in the command, where the script takes its batch size."
            raise InputError("this script's trace holds at its own batch size alone", remedy, key="batch_size")
        alike = [
            each
            for each in self._surveys_of(training=False)
            if self._surveyed[each][BATCH].max() == self.traced_batch_size
        ]
        return [*self._surveys_of(training=True), *filter(self._follows_batch_size, alike)]

    @cached_property
    def _tables(self) -> tuple[list[Columns], list[int]]:
        shapes, listed = list(self._surveyed), [each.listed for each in self.script.surveys]
        data, samples = self.settings.data, self.study.samples(self.settings.dims, self.settings.data, "")
        for survey in self._surveys_of(training=True) if data and samples else ():
            assert data and samples
            shapes[survey], listed[survey] = tables.from_file(shapes[survey], samples, data, self.script.ranks)
        for survey in self._resized:
            shapes[survey] = tables.at_batch_size(shapes[survey], listed[survey], self.batch_size)
        return shapes, listed

    @cached_property
    def run(self) -> ScriptRun:
        return ScriptRun(self.script, self._steps, *self._tables, self.scratch(), self.rooms)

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
        return [*self._whole.trace.guesses, *super().guesses, *[beyond] * self.run.stand_ins.beyond]

    def at_least(self) -> "CommandWorkload":
        other = CommandWorkload(self.study, self.settings.model_copy(update={"least_sizes": True}), self._resized_to)
        other.gpu, other.other_ranks = self.gpu, self.other_ranks
        return other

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
    def largest_batch_size(self) -> int:
        samples = next((each.samples for each in self.loop.loaders if each.role == "training"), None)
        return min(samples or MAX_BATCH_SIZE, MAX_BATCH_SIZE)

    @property
    def epochs(self) -> int | None:
        return self.loop.epochs

    @property
    def lengths(self) -> Mapping[str, np.ndarray]:
        shapes, listed = self._tables
        survey = next(iter(self._surveys_of(training=True)), None)
        return (
            {} if survey is None else {name: shapes[survey][name][: listed[survey]] for name in dims_of(shapes[survey])}
        )


CommandCase = Case[CommandWorkload]
