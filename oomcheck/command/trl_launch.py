"""`trl sft` and its kin only launch a script of TRL's in another process. This gives the line that they would run."""

import importlib.util
import os
from collections.abc import Mapping, Sequence

from oomcheck.command.accelerate_launch import SWITCHES, default_config, read_settings
from oomcheck.command.flags import flag_name

_FOR_TORCHRUN = (
    "nproc_per_node",
    "nnodes",
    "node_rank",
    "master_addr",
    "master_port",
    "standalone",
    "rdzv_id",
    "rdzv_endpoint",
)
_FOR_EITHER = ("rdzv_backend", "max_restarts")
_FOR_ACCELERATE = (
    *("accelerate_config", "config_file", "num_processes", "num_machines", "machine_rank", "gpu_ids"),
    *("main_process_ip", "main_process_port", "mixed_precision", "dynamo_backend", "zero_stage"),
    *("multi_gpu", "use_deepspeed", "use_fsdp"),
)
_LAUNCH_FLAGS = (*_FOR_TORCHRUN, *_FOR_EITHER, *_FOR_ACCELERATE)
_TRAINERS = ("sft", "dpo", "grpo", "kto", "reward", "rloo", "distillation")


def trl_line(words: Sequence[str], folder: str, environment: Mapping[str, str], cards: int) -> list[str] | None:
    """The command behind the words after `trl`, or None if they start no training."""
    spec = importlib.util.find_spec("trl")
    package = os.path.dirname(spec.origin) if spec and spec.origin else ""
    if not package or not words or words[0] not in _TRAINERS:
        return None
    launch, arguments = _separate(words[1:], folder)
    script = [os.path.join(package, "scripts", f"{words[0]}.py"), *arguments]
    if any(name in _FOR_ACCELERATE for name in launch) or (not launch and default_config(folder, environment)):
        if name := launch.pop("accelerate_config", None):
            is_file = os.path.isfile(os.path.join(folder, name))
            launch["config_file"] = name if is_file else os.path.join(package, "accelerate_configs", f"{name}.yaml")
        return ["accelerate", "launch", *_as_words(launch), *script]
    if launch or cards > 1:
        return ["torchrun", *_as_words({"nproc_per_node": str(cards)} | launch), *script]
    return ["python", *script]


def _separate(words: Sequence[str], folder: str) -> tuple[dict[str, str], list[str]]:
    """The launcher's flags, from the line and from its `--config` file, and the words left for the script."""
    launch, arguments, rest = {}, [], iter(words)
    for word in rest:
        if word.startswith("--") and (name := flag_name(word)) in _LAUNCH_FLAGS:
            is_whole = "=" in word or name in (*SWITCHES, "standalone")
            launch[name] = word.partition("=")[2] if is_whole else next(rest, "")
        else:
            arguments.append(word)
    if "--config" in arguments[:-1]:
        settings = read_settings(os.path.join(folder, arguments[arguments.index("--config") + 1]))
        in_file = {name: value for name, value in settings.items() if name in _LAUNCH_FLAGS and value is not False}
        launch = {name: "" if value is True else str(value) for name, value in in_file.items()} | launch
    return launch, arguments


def _as_words(flags: dict[str, str]) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in flags.items()]
