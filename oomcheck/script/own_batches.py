"""For a script that forms its batches without a `DataLoader`: its generator is surveyed as the loop goes."""

from oomcheck.guesses import doubt
from oomcheck.meta.recorder import made_in
from oomcheck.meta.state import Tracing
from oomcheck.script.loops import Stream

ROUNDED_UP = (
    "The script forms its own batches, and their shapes vary. The largest were traced, and stand for the others. "
    "Reserved memory is less exact for it."
)
UNSURVEYED = doubt(
    "The steps of the loop keep differing from one another, and those that were traced stand for the rest.",
    "If the script forms its own batches, let a DataLoader or a generator yield them, so that all are surveyed.",
)
_TOO_SLOW = doubt(
    "The script's own batches could not all be read in time, so a larger one may come.",
    "Raise `survey_timeout`.",
    key="survey_timeout",
)


def pass_over(tracing: Tracing, stream: Stream, most: float, rate: int, seconds: float) -> int:
    """As `Stream.pass_over`. What the dropped batches took on the card is left out of the trace."""
    events, start = tracing.recorder.events, len(tracing.recorder.events)
    before, tracing.fetching = tracing.fetching, True
    try:
        cycles = stream.pass_over(most, rate, seconds)
    finally:
        tracing.fetching = before
    dropped = {allocation for allocation in made_in(events[start:]) if allocation.freed_in is not None}
    events[start:] = [event for event in events[start:] if event[1] not in dropped]
    if stream.too_slow:
        tracing.guess(_TOO_SLOW)
    return cycles
