"""The traces of one job, fetched as shapes call for them."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.replay.native import NativeReplay
from oomcheck.config.settings import Settings
from oomcheck.errors import TraceError
from oomcheck.gpus.gpu import Gpu
from oomcheck.trace.evaluate import Expressions
from oomcheck.trace.format import Branches, Trace
from oomcheck.trace.listed_run import ListedRun
from oomcheck.trace.symbols import Shape
from oomcheck.worker.cache import CachedTrace


class TraceSource(Protocol):
    def begin_check(self) -> None: ...

    def prepare(self, settings: Settings, gpu: Gpu) -> None: ...

    def anticipate(self, settings: Settings, gpu: Gpu, shape: Shape, holds: Callable[[CachedTrace], bool]) -> None: ...

    def anticipated(self, settings: Settings, gpu: Gpu) -> Trace | None: ...

    def trace(
        self, settings: Settings, gpu: Gpu, shape: Shape, holds: Callable[[CachedTrace], bool], known: Branches | None
    ) -> Trace: ...

    def rehearse(self, settings: Settings, gpu: Gpu, run: ListedRun, holds: Callable[[CachedTrace], bool]) -> Trace: ...


class TraceSet:
    def __init__(self, source: TraceSource, announce: Callable[[], None], branches: Branches | None) -> None:
        """With `branches`, the job is taken to go the same ways as the one that they were found in."""
        self._source, self._announce, self._branches = source, announce, branches
        self.native = NativeReplay()
        self._known: list[EstimatedTrace] = []
        self._rehearsed: list[tuple[ListedRun, Trace]] = []
        self._anticipated: Shape | None = None
        self._refused: dict[tuple[object, ...], TraceError] = {}

    def known_on(self, gpu: Gpu) -> list[EstimatedTrace]:
        return [traced for traced in self._known if gpu.has(traced.trace.card)]

    def known_at(self, gpu: Gpu, shape: Shape) -> EstimatedTrace | None:
        return next((traced for traced in self.known_on(gpu) if traced.holds_at(shape)), None)

    def anticipate(self, settings: Settings, gpu: Gpu, shape: Shape) -> None:
        """Starts on a trace that will be wanted soon, and returns at once."""
        if not self.known_at(gpu, shape):
            self._source.anticipate(settings, gpu, shape, partial(self._holds, gpu, shape))
            self._anticipated = shape

    def at(self, settings: Settings, gpu: Gpu, shape: Shape) -> EstimatedTrace:
        """A trace that holds at this shape, which is fetched unless a known one does. A failure is remembered."""
        if traced := self.known_at(gpu, shape):
            return traced
        key = (gpu.name, gpu.capacity_bytes, *shape.values())
        if key in self._refused:
            raise self._refused[key]
        self._announce()
        if self._anticipated and shape["batch"] >= self._anticipated["batch"]:
            self._anticipated = None
            if trace := self._source.anticipated(settings, gpu):
                self._known.append(EstimatedTrace(trace))
                return self.at(settings, gpu, shape)
        try:
            holds = partial(self._holds, gpu, shape)
            traced = EstimatedTrace(self._source.trace(settings, gpu, shape, holds, self._branches))
        except TraceError as error:
            self._refused[key] = error
            raise
        if not traced.holds_at(shape):
            raise TraceError(f"The trace at {shape} does not hold at its own shape.", "This is a defect in oomcheck.")
        self._known.append(traced)
        return traced

    def rehearsed(self, settings: Settings, gpu: Gpu, run: ListedRun) -> Trace:
        """The trace of a whole run, for a job that is not steady."""
        for known, trace in self._rehearsed:
            if known == run and gpu.has(trace.card):
                return trace
        self._announce()
        trace = self._source.rehearse(settings, gpu, run, lambda entry: gpu.has(entry.card))
        self._rehearsed.append((run, trace))
        return trace

    def _holds(self, gpu: Gpu, shape: Shape, entry: CachedTrace) -> bool:
        allowed = self._branches is not None or not entry.borrowed
        return allowed and gpu.has(entry.card) and all(Expressions(entry.nodes, entry.guards).at(shape))
