"""What every workload that comes from a config shares: its card, and where its traces come from."""

from collections.abc import Iterator

from oomcheck.allocator import parse_settings
from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.workload import Workload
from oomcheck.config.settings import Settings
from oomcheck.gpus import Gpu, cards_with_room
from oomcheck.trace.symbols import Shape
from oomcheck.workloads.study import Study


class ConfiguredWorkload(Workload):
    def __init__(self, study: Study, settings: Settings) -> None:
        parse_settings(settings.gpu.allocator, settings.gpu.memory_fraction)  # a mistake there costs no trace
        self.study, self.settings, self.gpu_settings = study, settings, settings.gpu
        self.gpu = study.gpu(settings)
        self.traces = study.traces(settings, self.gpu)
        self.native = self.traces.native

    def trace_at(self, shape: Shape) -> EstimatedTrace:
        return self.traces.at(self.settings, self.gpu, shape)

    def cards_with_room(self, least_gain: float) -> Iterator[Gpu]:
        return iter(
            cards_with_room(
                int(self.estimate()), self.gpu, self.gpu_settings, self.settings.distributed, least_gain=least_gain
            )
        )
