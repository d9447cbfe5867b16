"""torchrun, `accelerate launch` and `deepspeed` read their own flags, and then start one rank in this very process."""

import functools
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oomcheck.command import Command
from oomcheck.command.command import bad_command, every_card
from oomcheck.command.targets import program_target
from oomcheck.meta.state import slot
from oomcheck.patching import patch_on_import, wrap_on_import
from oomcheck.processes import visible_cards

Start = Callable[[Sequence[str], Mapping[str, str]], None]
_MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
_OWN_RANK = ("RANK", "SLURM_PROCID")
_OWN_LOCAL_RANK = ("LOCAL_RANK", "SLURM_LOCALID")


def take_seat() -> None:
    """Learns of the other ranks from this process's variables, and makes those the traced rank's."""
    variables, tracing = os.environ, slot.tracing
    ranks = int(variables.get("WORLD_SIZE") or variables.get("SLURM_STEP_NUM_TASKS") or 0)
    if tracing is None:
        return
    if visible := visible_cards():
        tracing.cards.count, tracing.cards.is_count_known = len(visible[: tracing.cards.of_machine]), True
    elif not tracing.cards.is_count_known and (count := variables.get("SLURM_GPUS_ON_NODE")):
        tracing.cards.count, tracing.cards.is_count_known = int(count), True
    if not ranks:
        return
    most = tracing.cards.count if tracing.cards.is_count_known else ranks
    local = int(variables.get("LOCAL_WORLD_SIZE") or variables.get("SLURM_NTASKS_PER_NODE") or min(ranks, most))
    tracing.ranks.launched, tracing.ranks.siblings.count = ranks, local - 1
    tracing.cards.count = tracing.cards.count if tracing.cards.is_count_known else local
    for names, rank in ((_OWN_RANK, tracing.ranks.own), (_OWN_LOCAL_RANK, tracing.ranks.own % local)):
        variables.update({name: str(rank) for name in names if name in variables})


def _ranks(machines: int, local: int) -> dict[str, str]:
    sizes = {"WORLD_SIZE": str(machines * local), "LOCAL_WORLD_SIZE": str(local)}
    return {"RANK": "0", "LOCAL_RANK": "0", **sizes, **_MEETING}


def _every_card(launcher: str) -> int:
    import torch

    if slot.tracing and not slot.tracing.cards.is_count_known:
        raise every_card(launcher)
    return torch.cuda.device_count()


def _launch_agent(start: Start, config: Any, entrypoint: Any, arguments: Sequence[Any], *_: Any, **__: Any) -> Any:
    """Runs one rank, with the variables that `LocalElasticAgent` sets.

    Of an elastic range it takes the fewest machines, which leave the largest shards.
    """
    variables = _ranks(config.min_nodes, config.nproc_per_node) | {
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": str(config.min_nodes),
        "ROLE_NAME": config.role,
        "ROLE_RANK": "0",
        "ROLE_WORLD_SIZE": str(config.min_nodes * config.nproc_per_node),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts),
        "TORCHELASTIC_RUN_ID": config.run_id or "none",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    if callable(entrypoint):
        os.environ.update(variables)
        take_seat()
        return {0: entrypoint(*arguments)}
    start([entrypoint, *map(str, arguments)], variables)
    return {0: None}


def _local_world_size(original: Any, given: Any) -> Any:
    return _every_card(f"`--nproc_per_node {given}`") if given in ("gpu", "auto") else original(given)


def _validate_accelerate(original: Any, arguments: Any) -> Any:
    """Settles the number of cards, and then lets `accelerate launch` check its flags.

    Without a config file, it counts the cards to choose between one process and several.
    """
    has_config = arguments.config_file or os.path.isfile(original.__globals__["default_config_file"])
    if slot.tracing and not (slot.tracing.cards.is_count_known or has_config or arguments.cpu):
        named = arguments.gpu_ids not in (None, "all") and len(arguments.gpu_ids.split(","))
        each = arguments.num_processes and arguments.num_processes // (arguments.num_machines or 1)
        slot.tracing.cards.count = named or each or _every_card("`accelerate launch`")
    try:
        return original(arguments)
    except (ValueError, OSError) as error:
        remedy = "Correct its flags or its config file."
        raise bad_command(f"`accelerate launch` refuses this: {error}", remedy) from None


def _accelerate_alone(start: Start, original: Any, arguments: Any) -> None:
    start(*original.__globals__["prepare_simple_launcher_cmd_env"](arguments))


def _accelerate_with_deepspeed(original: Any, arguments: Any) -> None:
    """Has accelerate start DeepSpeed's ranks through torchrun. Over several machines it would go by ssh."""
    arguments.deepspeed_multinode_launcher = "standard"
    arguments.main_process_ip = _MEETING["MASTER_ADDR"]
    original(arguments)


def _deepspeed(start: Start, original: Any, words: Sequence[str] | None = None) -> None:
    """Starts one rank of a `deepspeed` command, with the variables that `deepspeed/launcher/launch.py` sets."""
    runner = sys.modules[original.__module__]
    flags = runner.parse_args(words)
    if not (pool := runner.fetch_hostfile(flags.hostfile)):
        named = [int(card) + 1 for card in flags.include.partition(":")[2].split(",") if card.isdecimal()]
        pool = {
            "localhost": max([flags.num_gpus, *named]) if flags.num_gpus > 0 or named else _every_card("`deepspeed`")
        }
    cards = list(runner.parse_inclusion_exclusion(pool, flags.include, flags.exclude).values())
    machines = flags.num_nodes if flags.num_nodes > 0 else len(cards)
    local = flags.num_gpus if flags.num_gpus > 0 else len(cards[0])
    python = [] if flags.no_python else [sys.executable, "-m"] if flags.module else [sys.executable]
    added = [] if flags.no_local_rank else ["--local_rank=${local_rank}"]
    variables = _ranks(machines, local) | {"CROSS_RANK": "0", "CROSS_SIZE": str(machines), "LOCAL_SIZE": str(local)}
    if flags.num_nodes <= 0 and flags.num_gpus <= 0:
        variables["WORLD_SIZE"] = str(sum(map(len, cards)))
    start([*python, flags.user_script, *added, *flags.user_args], variables)


def install(run: Callable[[Command], None]) -> None:
    """Patches the launchers. `run` is given the rank's command, once the variables are that rank's."""

    def start(words: Sequence[str], variables: Mapping[str, str]) -> None:
        os.environ.update({name: str(value) for name, value in variables.items()})
        take_seat()
        words = [word.replace("${local_rank}", os.environ.get("LOCAL_RANK", "0")) for word in words]
        script = next((word for word in words[1:] if word != "-u"), "")
        if words[0] == sys.executable and shutil.which(script) and not os.path.exists(script):
            words = words[words.index(script) :]  # a console script, as in `accelerate launch axolotl train`
        run(program_target(words, os.getcwd(), os.environ))

    patch_on_import("torch.distributed.launcher.api", "launch_agent", functools.partial(_launch_agent, start))
    wrap_on_import("torch.distributed.run", "determine_local_world_size", _local_world_size)
    accelerate = "accelerate.commands.launch"
    wrap_on_import(accelerate, "_validate_launch_command", _validate_accelerate)
    wrap_on_import(accelerate, "simple_launcher", functools.partial(_accelerate_alone, start))
    wrap_on_import(accelerate, "deepspeed_launcher", _accelerate_with_deepspeed)
    patch_on_import("accelerate.utils.launch", "is_port_in_use", lambda *_: False)  # a real run may be using it
    wrap_on_import("deepspeed.launcher.runner", "main", functools.partial(_deepspeed, start))
