"""Many checks through one worker, so that torch and the model libraries are imported once."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from oomcheck.config import load_config
from oomcheck.result import Result
from oomcheck.worker.cache import TraceCache
from oomcheck.worker.client import Tracer
from oomcheck.workloads.answer import answer
from oomcheck.workloads.study import Study

Check = Callable[[Mapping[str, Any]], Result]


@contextlib.contextmanager
def checker() -> Iterator[Check]:
    """A job's second batch size replays the cached trace of its first."""
    with Tracer(TraceCache()) as tracer:

        def check(source: Mapping[str, Any]) -> Result:
            config = load_config(source, {})
            tracer.expect(config.settings)
            return answer(Study(tracer, None), config, search=False, remedies=False, details=False)

        yield check
