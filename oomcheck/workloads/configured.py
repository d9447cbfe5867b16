"""What every workload that comes from a config shares: its card, and where its traces come from."""

from oomcheck.allocator import parse_settings
from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.workload import Workload
from oomcheck.config.settings import Settings
from oomcheck.gpus import Gpu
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

    def card_named(self, key: str) -> Gpu:
        card = self.gpu_settings.model_copy(update={"name": key, "memory": None, "overhead": None})
        return self.study.gpu(self.settings.model_copy(update={"gpu": card}))
