"""Frees what a step left in reference cycles, and says how much of it a real run could pile up."""

import gc
import sys

from oomcheck.guesses import doubt
from oomcheck.meta.state import Tracing
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.trace.format import Action

_THRESHOLD = 2000 if sys.version_info >= (3, 13) else 700
"""CPython collects after so many new objects. Each step leaves one at least, so that is the most steps in between."""


class Garbage:
    def __init__(self, tracing: Tracing) -> None:
        self._tracing, self._full_collections = tracing, full_collections()
        self._latest = "", 0
        """The line of the largest tensor in the latest cycles that were freed, and the updates by then."""

    def collect(self, updates: int, *, recurs: bool) -> None:
        """Frees the cycles that a step has left, with a doubt if one line leaves them in update after update.

        `recurs` says that the step is none of the first, which leave cycles as they import and set up.
        """
        tracing, events = self._tracing, self._tracing.recorder.events
        job_collects = full_collections() > self._full_collections
        self._full_collections = full_collections()
        if job_collects and recurs:  # and so the trace has the frees where they really are
            return
        before = len(events)
        gc.collect(0)
        freed = [allocation for action, allocation in events[before:] if action == Action.FREE]
        if not freed:
            return
        line = max(freed, key=lambda allocation: hint(allocation.request.size)).site.line
        earlier, self._latest = self._latest, (line, updates)
        if recurs and earlier in ((line, updates), (line, updates - 1)):
            guess = doubt(
                f"Each step leaves the tensor made at {line} in a reference cycle, where it stays until Python's "
                "collector runs.",
                "Break the cycle, or call `gc.collect()` in each step.",
                line=line,
            )
            tracing.guess(guess, _THRESHOLD * sum(allocation.request.size for allocation in freed))


def full_collections() -> int:
    return gc.get_stats()[-1]["collections"]
