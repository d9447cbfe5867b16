"""The libraries that a config's keys stand for. One that is installed runs; any other is counted by a rule."""

from importlib.util import find_spec

from oomcheck.config.settings import Settings
from oomcheck.integrations.bitsandbytes import optimizers as bitsandbytes_optim
from oomcheck.integrations.deepspeed import rule as deepspeed

BITSANDBYTES, DEEPSPEED = "bitsandbytes", "deepspeed"


def for_keys(settings: Settings) -> list[str]:
    """Those that the job uses and that are installed."""
    quantised = any(spec.quantization for spec in (settings.model, *settings.models.values()))
    used = {
        BITSANDBYTES: quantised or settings.optimizer.name.lower() in bitsandbytes_optim.KINDS,
        DEEPSPEED: settings.distributed is not None and settings.distributed.strategy in deepspeed.STRATEGIES,
    }
    return [name for name, is_used in used.items() if is_used and find_spec(name)]
