"""How many ranks `accelerate launch` starts. It follows `_validate_launch_command`, which is slow to import."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from oomcheck.command.command import bad_command
from oomcheck.command.flags import count, read_flags
from oomcheck.command.launchers import Launch

_DISTRIBUTING = ("multi_gpu", "use_deepspeed", "use_fsdp", "use_megatron_lm")
SWITCHES = (
    *_DISTRIBUTING,
    *("m", "module", "no_python", "q", "quiet", "debug", "cpu", "same_network", "enable_cpu_affinity"),
    *("dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation", "use_parallelism_config"),
    *("tpu", "tpu_cluster", "no_tpu_cluster", "tpu_use_sudo", "downcast_bf16", "fp8_use_autocast_during_eval"),
)


def accelerate(words: Sequence[str], folder: str, environment: Mapping[str, str], cards: int) -> Launch:
    """Reads the words after `accelerate launch`, and the config file that they name or the default one."""
    flags = read_flags("accelerate launch", words, SWITCHES)
    values = flags.values
    path = values.get("config_file") or default_config(folder, environment)
    config = read_settings(os.path.join(folder, path)) if path else {}
    distributed = any(name in values for name in _DISTRIBUTING) or not path
    # YAML reads a bare NO as false.
    distributed |= config.get("distributed_type") not in (None, False, "NO")
    if "cpu" in values or not distributed:
        return Launch("accelerate", flags, 1, 1)
    ranks = count("num_processes", values.get("num_processes", config.get("num_processes", cards)))
    machines = count("num_machines", values.get("num_machines", config.get("num_machines", 1)))
    if ranks < machines:
        remedy = "`num_processes` counts those of all machines together."
        raise bad_command(f"{ranks} processes cannot run on {machines} machines.", remedy)
    return Launch("accelerate", flags, ranks // machines * machines, ranks // machines)


def default_config(folder: str, environment: Mapping[str, str]) -> str | None:
    """The file that `accelerate config` wrote, if there is one."""
    home = environment.get("HF_HOME") or os.path.join(environment.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    path = os.path.join(folder, os.path.expanduser(home), "accelerate", "default_config.yaml")
    return path if os.path.isfile(path) else None


def read_settings(path: str) -> dict[str, Any]:
    """The keys of a launcher's YAML or JSON file."""
    try:
        with open(path, "rb") as file:
            settings = yaml.safe_load(file)
    except OSError as error:
        raise bad_command(f"The config file {path} cannot be read: {error.strerror}.", "Correct the path.") from None
    except yaml.YAMLError as error:
        raise bad_command(f"The config file {path} is not valid YAML.", str(error)) from None
    if not isinstance(settings, dict):
        raise bad_command(
            f"The config file {path} holds no settings.", "It should have lines such as `num_processes: 8`."
        )
    return settings
