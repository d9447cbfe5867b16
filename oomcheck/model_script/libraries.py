"""The libraries that a config's keys stand for. One that is installed runs; any other is counted by a rule."""

from collections.abc import Callable
from importlib.util import find_spec

from oomcheck.config.settings import Settings
from oomcheck.errors import TraceError
from oomcheck.guesses import stated
from oomcheck.integrations.bitsandbytes import optimizers as bitsandbytes_optim
from oomcheck.integrations.deepspeed import rule as deepspeed
from oomcheck.trace.format import Trace

BITSANDBYTES, DEEPSPEED = "bitsandbytes", "deepspeed"


def for_keys(settings: Settings) -> list[str]:
    """The libraries that the job uses and that are installed."""
    quantised = any(spec.quantization for spec in (settings.model, *settings.models.values()))
    used = {
        BITSANDBYTES: quantised or settings.optimizer.name.lower() in bitsandbytes_optim.KINDS,
        DEEPSPEED: settings.distributed is not None and settings.distributed.strategy in deepspeed.STRATEGIES,
    }
    return [name for name, is_used in used.items() if is_used and find_spec(name)]


def real_or_by_rules(settings: Settings, trace_with: Callable[[list[str]], Trace]) -> Trace:
    """Traces the job with the installed libraries, or with rules in their place if that fails.

    `trace_with` is given the libraries that are to run their own code.
    """
    installed = for_keys(settings)
    try:
        return trace_with(installed)
    except TraceError as error:
        if not installed:
            raise
        trace = trace_with([])
        trace.guesses.append(
            stated(f"Rules stand in for {' and '.join(installed)}, which could not be traced. {error.reason}")
        )
        return trace
