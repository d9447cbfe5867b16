"""Says why a script stopped, what had been seen of it, and what to do next without a GPU."""

import re
import sys
import traceback
from socket import gaierror
from urllib.error import URLError

from oomcheck.errors import TraceError
from oomcheck.forks import describe
from oomcheck.locations import PACKAGE
from oomcheck.meta.call_sites import failing_line
from oomcheck.run.batches.feeds import UNREADABLE_BATCH
from oomcheck.run.observer import ScriptObserver
from oomcheck.tracing import failures
from oomcheck.units import counted, format_bytes

_TRY_ON_CPU = (
    "Run a few steps on the CPU. If they raise this too, the fault is the script's. If not, it is oomcheck's: please "
    "report it, and meanwhile check the model alone with `oomcheck init file.py:Class`."
)


def print_traceback(error: BaseException) -> None:
    """Prints an error as Python would: without the frames that run the script, and for an exit only its message."""
    if isinstance(error, SystemExit):
        print(error.code if isinstance(error.code, str) else "", file=sys.stderr)
        return
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(PACKAGE):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def was_saving(error: BaseException) -> bool:
    return any("save" in frame.name.lower() for frame in traceback.extract_tb(error.__traceback__))


def explain(error: BaseException, usual: TraceError, observer: ScriptObserver) -> TraceError:
    """The cause and the next step, with what had been seen of the job by then."""
    cause = _cause(error, usual)
    return TraceError(cause.reason, "\n\n".join(filter(None, (cause.remedy, _seen(observer)))), cause.fault)


def _seen(observer: ScriptObserver) -> str:
    if not (peak := observer.tracing.recorder.most_ever_held):
        return ""
    parts = [f"{each.kind} with {sum(each.sizes.values()):,} parameters" for each in observer.seen_models.values()]
    parts += [*observer.optimizers, counted(observer.updates, "update")]
    return f"Seen before that: {', '.join(parts)}. The job needs at least {format_bytes(peak)} for its tensors."


def _wanted_network(error: BaseException | None) -> bool:
    """Whether the error's chain holds a network error, since libraries wrap the socket's error in their own."""
    seen: list[BaseException] = []
    while error and error not in seen:
        seen.append(error)
        error = error.__cause__ or error.__context__
    of_servers = (each for each in seen if not isinstance(each, BrokenPipeError))  # that is a child's which has ended
    return any(isinstance(each, ConnectionError | gaierror | URLError) for each in of_servers)


def _cause(error: BaseException, usual: TraceError) -> TraceError:
    where = f" at {line}" if (line := failing_line(error)) else ""
    if isinstance(error, SystemExit) and (missing := re.search(r"No module named '?([\w.]+)", str(error.code))):
        # `python -m` exits with a message, where an import would raise.
        return TraceError(
            f"The command needs `{missing[1]}`, which is not installed.",
            "Run oomcheck in the environment that you train in.",
            "script",
        )
    if isinstance(error, SystemExit):
        return TraceError(
            f"The script exited{where} with {error.code or 0!r}, before its training was over.",
            "Its last output may say why.",
        )
    if isinstance(error, EOFError | ValueError) and re.search("stdin|EOF when reading a line", str(error)):
        return TraceError(
            f"The script waits for input{where}.", "Give the answer as an argument, or in the environment.", "oomcheck"
        )
    if isinstance(error, ModuleNotFoundError):
        return TraceError(
            f"The script imports `{error.name}`{where}, which is not installed.",
            "Run oomcheck in the environment that you train in.",
            usual.fault,
        )
    if batch := vars(error).get(UNREADABLE_BATCH):
        reason = f"Batch {batch:,} of an epoch cannot be read, so a real run would end there: {describe(error)}"
        return TraceError(reason, "Mend that sample, or take it out of the dataset.", "script")
    if isinstance(error, failures.UntraceableOperator):
        return usual
    reason = usual.reason.replace("The job", "The script", 1)
    if _wanted_network(error):
        return TraceError(reason, "It tried to reach a server. Fetch its files first, or add `--allow-network`.")
    return TraceError(reason, _TRY_ON_CPU)
