"""What the workloads of one check share: traces, length files, and a place to report progress."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping

from oomcheck.config.settings import DataSettings, DimSettings, GpuSettings, Settings
from oomcheck.data import Samples, load_samples
from oomcheck.data.load import Tables
from oomcheck.gpus import Gpu, OtherRanks, resolve_gpu
from oomcheck.trace.format import Branches
from oomcheck.worker.cache import job_key
from oomcheck.workloads.trace_set import TraceSet, TraceSource

Progress = Callable[[str, int, int | None], None]
"""Gets what is being done, and how many of how many steps are over. The total is None when there is no count."""

_SAMPLES_KEPT = 2
"""How many sets of samples always stay: the config's own, for training and evaluation.

Of a remedy's sets, only the latest is kept.
"""


class OutOfTime(Exception):
    """The time for a search is up."""


class Study:
    def __init__(self, source: TraceSource, progress: Progress | None = None) -> None:
        self._source, self._progress = source, progress
        self._stage, self._deadline = "", math.inf
        self._trace_sets: dict[str, TraceSet] = {}
        self._samples: dict[str, Samples] = {}
        self._tables: Tables = {}
        self._gpus: dict[str, Gpu] = {}
        self.branches: Branches | None = None
        """Sides of unknown branches. Once they are set, jobs that are met for the first time take them."""

    def begin_check(self) -> None:
        self._source.begin_check()

    def begin(self, stage: str) -> None:
        self._stage = stage
        self.tick(0, None)

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Sets a deadline: inside, the first trace that would start after so long raises `OutOfTime`."""
        self._deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = math.inf

    def gpu(self, settings: GpuSettings, ranks: OtherRanks, variables: Mapping[str, str]) -> Gpu:
        """The card that these settings name. A local card is asked once, so that every case meets the same one."""
        key = settings.model_dump_json(exclude={"allocator", "memory_fraction", "cudnn_scratch_scale"})
        key += repr((ranks, variables))
        if key not in self._gpus:
            self._gpus[key] = resolve_gpu(settings, ranks, variables)
        return self._gpus[key]

    def traces(self, settings: Settings, gpu: Gpu) -> TraceSet:
        """The job's set of traces, shared by all the settings that differ in nothing that a trace depends on."""
        key = job_key(settings, gpu)
        if key not in self._trace_sets:
            self._source.prepare(settings, gpu)
            self._trace_sets[key] = TraceSet(self._source, self._announce_trace, self.branches)
        return self._trace_sets[key]

    def samples(self, dims: Mapping[str, int | DimSettings], data: DataSettings | None, prefix: str) -> Samples | None:
        if data is None:
            return None
        key = repr((dims, data.file, data.format, data.count, data.id_column, data.sample_rate, data.seed))
        if key not in self._samples:
            for stale in list(self._samples)[_SAMPLES_KEPT:]:
                del self._samples[stale]
            self._say("Reading the lengths")
            self._samples[key] = load_samples(dims, data, prefix, self._tables)
        return self._samples[key]

    def _announce_trace(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime
        self._say("Tracing the model")

    def _say(self, stage: str) -> None:
        if self._progress:
            self._progress(stage, 0, None)

    def tick(self, done: int, total: int | None) -> None:
        if self._progress:
            self._progress(self._stage, done, total)
