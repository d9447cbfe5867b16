"""What every workload that comes from a config shares: its card, and where its traces come from."""

import os
from collections.abc import Iterator, Mapping

from oomcheck.allocator import parse_settings
from oomcheck.allocator.environment import exported, ignored
from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.workload import Workload
from oomcheck.config.settings import Settings
from oomcheck.errors import InputError, TraceError
from oomcheck.gpus import Gpu, OtherRanks, cards_with_room
from oomcheck.guesses import Guess, doubt, stated
from oomcheck.trace.format import Trace
from oomcheck.trace.symbols import Shape
from oomcheck.workloads.study import Study


class ConfiguredWorkload(Workload):
    def __init__(self, study: Study, settings: Settings, ranks: OtherRanks, variables: Mapping[str, str]) -> None:
        """`variables` are those that the job's command line sets."""
        self.study, self.settings, self.gpu_settings = study, settings, settings.gpu
        self._variable, text = ("", "") if "allocator" in settings.gpu.model_fields_set else exported(os.environ)
        if text:
            _check(text, f"The environment's {self._variable}")
            self.gpu_settings = settings.gpu.model_copy(update={"allocator": text})
        parse_settings(self.gpu_settings.allocator, settings.gpu.memory_fraction)  # a mistake there costs no trace
        self.other_ranks, self.allows_doubts = ranks, settings.allow_doubts
        self.gpu = study.gpu(settings.gpu, ranks, variables)
        self.traces = study.traces(settings, self.gpu)
        self.native = self.traces.native

    def trace_at(self, shape: Shape) -> EstimatedTrace:
        return self.traces.at(self.settings, self.gpu, shape)

    @property
    def known_traces(self) -> list[Trace]:
        return [traced.trace for traced in self.traces.known_on(self.gpu)]

    @property
    def guesses(self) -> list[Guess]:
        return [*super().guesses, *self._of_settings()]

    def _of_settings(self) -> Iterator[Guess]:
        if (text := self.own_allocator) is not None:
            yield stated(f"The job sets the allocator's settings to `{text}` itself.")
        elif self._variable and (text := self.gpu_settings.allocator):
            what = f"`gpu.allocator` is not set, so {self._variable}={text} of the environment is used."
            yield stated(what, key="gpu.allocator")
        if "allocator" not in self.settings.gpu.model_fields_set:
            yield from ignored(os.environ)
        if self.settings.least_sizes:
            what = "Each size that depends on values is taken at its low end."
            yield doubt(what, "Leave out `least_sizes`.", key="least_sizes")

    def loop_summary(self, weights: str) -> list[str]:
        """A line for allocator settings from the environment, which neither the config nor the command shows."""
        text = self.gpu_settings.allocator
        inherited = self._variable and text and self.own_allocator is None
        return [f"{self._variable}={text}, from the environment"] if inherited else []

    def cards_with_room(self, least_gain: float) -> Iterator[Gpu]:
        return cards_with_room(int(self.estimate()), self.gpu, self.gpu_settings, self.other_ranks, least_gain)


def _check(text: str, source: str) -> None:
    """Blames a mistake in the allocator's settings on their source, and not on a key that the config lacks."""
    try:
        parse_settings(text)
    except InputError as error:
        raise InputError(f"{source} is wrong: {error.problem}", error.remedy) from None
    except TraceError as error:
        raise TraceError(error.reason.replace("gpu.allocator", source), error.remedy) from None
