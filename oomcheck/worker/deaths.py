"""Says why a pass ended without a trace, at which of the user's lines, and the way out."""

import signal

from oomcheck.errors import TraceError
from oomcheck.forks import ForkDied, Frames
from oomcheck.locations import PACKAGE, in_library


def explain_death(death: ForkDied, timeout: float) -> TraceError:
    place, status = _place(death.frames), death.status
    if death.raised:
        return TraceError(
            f"The job stopped{place} with {death.raised}",
            "Check that this code runs with the inputs that the config describes.",
        )
    if status is None:
        return TraceError(
            f"The trace was still running{place} after {timeout:g} seconds.",
            "If the code does not hang there, raise `trace_timeout`.",
        )
    if status >= 0:
        return TraceError(
            f"The job ended its process{place} with exit code {status}.",
            "Move that call out of the code that builds and runs the model.",
        )
    if status == -signal.SIGKILL:
        return TraceError(
            "The process that traced the job was killed, perhaps for want of host memory.",
            "Look for code that loads weights or data while the model is built.",
        )
    return TraceError(
        f"The job crashed{place} with signal {-status} ({signal.strsignal(-status)}).",
        "A traced tensor has no memory for native code to read. Declare such a call under `extensions`.",
    )


def _place(frames: Frames) -> str:
    """ " at FILE:LINE" for the user's own line among the frames; failing that, for a library's."""
    outside = [frame for frame in frames if not frame[0].startswith(("<", PACKAGE))]
    chosen = [frame for frame in outside if not in_library(frame[0])] or outside or frames
    return f" at {chosen[0][0]}:{chosen[0][1]}" if chosen else ""
