"""Knows the files that people have in place of a config of ours, and the command that trains from each."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from oomcheck.errors import InputError

_OURS = {"command", "model", "_BASE_"}
_TRL_TRAINERS = ("sft", "dpo", "grpo", "kto", "reward", "rloo")


class ForeignConfig(NamedTuple):
    """A training framework's own config file."""

    what: str
    """Such as `an axolotl config`."""
    program: tuple[str, ...]
    """The words before the file's name."""
    batch_key: str
    batch_override: str
    """The words that replace the file's batch size with `{batch_size}`."""
    guess: str = ""
    """What the file leaves open."""


def recipe_of(keys: Mapping[Any, Any], path: Path) -> ForeignConfig | None:
    """The framework whose config has these keys, or None.

    It is told by keys that the framework requires, never by the file's name alone.
    """
    if keys.keys() & _OURS:
        return None
    per_device = "per_device_train_batch_size"
    if "base_model" in keys and keys.keys() & {"datasets", "pretraining_dataset", "sequence_len", "micro_batch_size"}:
        # `axolotl train` only launches this module in another process.
        program = ("python", "-m", "axolotl.cli.train")
        return ForeignConfig("an axolotl config", program, "micro_batch_size", "--micro_batch_size={batch_size}")
    if "model_name_or_path" not in keys:
        return None
    if keys.keys() & {"stage", "finetuning_type", "template", "cutoff_len"}:
        return ForeignConfig(
            "a LLaMA-Factory config", ("llamafactory-cli", "train"), per_device, f"{per_device}={{batch_size}}"
        )
    if keys.keys() & {"dataset_name", "datasets"}:
        guess = f"the file does not name its trainer: {', '.join(_TRL_TRAINERS)}"
        program = ("trl", _trl_trainer(keys, path), "--config")
        return ForeignConfig("a TRL config", program, per_device, f"--{per_device} {{batch_size}}", guess)
    return None


def _trl_trainer(keys: Mapping[Any, Any], path: Path) -> str:
    """The likeliest of TRL's trainers, from the file's name or else from its keys."""
    named = [word for word in re.split("[^a-z]+", path.stem.lower()) if word in _TRL_TRAINERS]
    if named:
        return named[0]
    if keys.keys() & {"num_generations", "reward_funcs"}:
        return "grpo"
    return "kto" if "desirable_weight" in keys else "dpo" if "beta" in keys else "sft"


def refuse_code(path: Path) -> None:
    """Raises InputError if the path names a Python or shell script."""
    if path.suffix.lower() == ".py":
        raise _refusal(path, "a script", ["python", str(path)])
    if path.suffix.lower() in (".sh", ".bash", ".slurm", ".sbatch"):
        remedy = "Give its Python line after --, as in `oomcheck run --gpu h100 -- python train.py --lr 3e-4`."
        raise InputError("this is a shell script, and not a config", remedy, file=str(path))


def refuse_foreign(keys: Mapping[Any, Any], path: Path) -> None:
    """Raises an InputError that names another tool's config, where otherwise its first key would be called unknown."""
    if recipe := recipe_of(keys, path):
        raise _refusal(path, recipe.what, [*recipe.program, str(path)], recipe.guess)
    if keys.keys() & _OURS:
        return
    if "distributed_type" in keys:
        line = shlex.join(["accelerate", "launch", "--config_file", str(path), "train.py"])
        remedy = f"Give the command that uses it, as in `oomcheck run --gpu h100 -- {line}`."
        raise InputError("this is Accelerate's config, and not oomcheck's", remedy, file=str(path))
    if "zero_optimization" in keys:
        remedy = "Give the command that uses it, as in `oomcheck run --gpu h100 -- deepspeed train.py ...`."
        raise InputError("this is DeepSpeed's config, and not oomcheck's", remedy, file=str(path))


def _refusal(path: Path, what: str, words: list[str], guess: str = "") -> InputError:
    aside = f" ({guess})" if guess else ""
    remedy = (
        f"Check it by its command, with your card in place of h100{aside}:\n"
        f"    oomcheck run --gpu h100 -- {shlex.join(words)}\n"
        f"Or write a config for it:\n    oomcheck init {shlex.quote(os.fspath(path))}"
    )
    return InputError(f"this is {what}, and not a config of oomcheck's", remedy, file=str(path))
