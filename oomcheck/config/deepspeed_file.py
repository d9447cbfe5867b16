"""Reads a DeepSpeed JSON file into the keys of a config. A key that the config sets itself wins."""

import json
from typing import Any

from oomcheck.errors import InputError

_KEY = "distributed.deepspeed"
_AUTO = "auto"
_STAGE_3_LIMIT = 1e9
"""DeepSpeed's default for `stage3_max_live_parameters` and `stage3_max_reuse_distance`."""


def read(path: str) -> dict[str, Any]:
    """The keys of a DeepSpeed file. Raises InputError unless it can be read and sets a ZeRO stage from 1 to 3."""
    try:
        with open(path, encoding="utf-8") as file:
            given = json.load(file)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}", "Give DeepSpeed's JSON file.", key=_KEY) from None
    if _section(given, "zero_optimization").get("stage") not in (1, 2, 3):
        remedy = "Check the script itself with `command`, which runs DeepSpeed."
        raise InputError(f"{path} sets no ZeRO stage from 1 to 3", remedy, key=_KEY)
    return dict(given)


def _section(parent: Any, name: str) -> dict[str, Any]:
    found = parent.get(name) if isinstance(parent, dict) else None
    return found if isinstance(found, dict) else {}


def _distributed(zero: dict[str, Any]) -> dict[str, Any]:
    """The `distributed` keys that DeepSpeed's `zero_optimization` section stands for."""

    def offloads(part: str) -> bool:
        return _section(zero, part).get("device") in ("cpu", "nvme")

    keys = {"strategy": f"zero{zero['stage']}", "cpu_offload": offloads("offload_optimizer")}
    if "reduce_bucket_size" in zero:
        keys["reduce_bucket_size"] = zero["reduce_bucket_size"]
    if zero["stage"] != 3:
        return {**keys, "overlap_comm": zero.get("overlap_comm") is True}
    # A weight that is needed again within the reuse distance stays gathered, whatever the other limit says.
    limits = [zero.get(f"stage3_max_{name}") for name in ("live_parameters", "reuse_distance")]
    live = max(limit if isinstance(limit, int | float) else _STAGE_3_LIMIT for limit in limits)
    return {**keys, "max_live_parameters": live, "offload_parameters": offloads("offload_param")}


def _batch(given: dict[str, Any], ranks: Any) -> tuple[Any, Any]:
    """A card's batch size and the accumulation, each `auto` if the file leaves it open.

    One that is missing follows from `train_batch_size`, as in `_set_batch_related_parameters` in DeepSpeed's config.py.
    """
    size, steps = given.get("train_micro_batch_size_per_gpu"), given.get("gradient_accumulation_steps")
    total = given.get("train_batch_size")
    if _are_counts(total, ranks, steps or 1) and size is None:
        size = total // ranks // (steps or 1)
    elif _are_counts(total, ranks, size) and steps is None:
        steps = total // ranks // size
    return _AUTO if size is None else size, _AUTO if steps is None else steps


def _are_counts(*values: Any) -> bool:
    return all(type(each) is int and each > 0 for each in values)


def with_deepspeed_file(config: dict[str, Any]) -> dict[str, Any]:
    """The config with the keys that its DeepSpeed file implies, if it names such a file.

    `auto` leaves a value to the config's own key, as it leaves it to the Trainer's arguments.
    """
    path = _section(config, "distributed").get("deepspeed")
    if not isinstance(path, str):
        return config
    given = read(path)
    halves = [name for name in ("bf16", "fp16") if _section(given, name).get("enabled") is True]
    training: dict[str, Any] = {"precision": halves[0]} if halves else {}
    size, steps = _batch(given, config["distributed"].get("world_size"))
    if steps != _AUTO:
        training["gradient_accumulation"] = steps
    return {
        **({} if size == _AUTO else {"batch_size": size}),
        **config,
        "training": {**training, **_section(config, "training")},
        "distributed": {**_distributed(given["zero_optimization"]), **config["distributed"]},
    }
