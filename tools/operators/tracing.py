"""Traces a single function, for the checks of operators."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from oomcheck.gpus.gpu import Gpu
from oomcheck.integrations import install
from oomcheck.trace.format import Trace
from oomcheck.trace.labels import Phase
from oomcheck.trace.schedule import ScheduledStep, StepKind
from oomcheck.trace.symbols import Shape
from oomcheck.tracing import observer
from oomcheck.tracing.annotator import SymbolValues
from oomcheck.tracing.single_pass import Choices, FailedPass, Progression, run_pass


def trace_function(
    function: Callable[..., Any], gpu: Gpu, shape: Shape | None = None, *, symbolic: bool = True
) -> Trace:
    """Traces `function(measure, **sizes)` in this process. What it does inside `with measure():` becomes the update."""
    install.for_tracing()

    def job(sizes: SymbolValues, watcher: observer.Observer) -> Progression:
        schedule = [ScheduledStep(StepKind.SETUP, 0)]

        @contextmanager
        def measure() -> Iterator[None]:
            schedule.append(ScheduledStep(StepKind.UPDATE, watcher.recorder.begin()))
            watcher.enter(Phase.FORWARD)
            yield
            watcher.recorder.begin()

        watcher.built({"model": torch.nn.Module()})
        function(measure, **sizes)
        return Progression(schedule)

    done = run_pass(job, gpu, shape or {}, Choices(symbolic))
    if isinstance(done, FailedPass):
        raise done.error
    return done.trace
