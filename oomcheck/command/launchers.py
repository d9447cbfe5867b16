"""How many ranks `torchrun` and `deepspeed` start, and what they add to the script's arguments."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from oomcheck.command.command import bad_command
from oomcheck.command.flags import Flags, count, read_flags

_SCRIPT_SWITCHES = ("m", "module", "no_python")
_TORCHRUN_SWITCHES = (*_SCRIPT_SWITCHES, "standalone", "run_path", "virtual_local_rank", "use_env")
_DEEPSPEED_SWITCHES = (
    *_SCRIPT_SWITCHES,
    *("no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "save_pid", "elastic_training", "bind_cores_to_rank"),
    *("q", "quiet"),
)
_DEEPSPEED_COUNTS = ("num_gpus", "num_accelerators", "num_nodes", "hostfile", "include", "exclude")


@dataclass(frozen=True)
class Launch:
    """What a launcher does. `added` goes before the script's own arguments."""

    name: str
    flags: Flags
    ranks: int
    local_ranks: int
    added: tuple[str, ...] = ()


def torchrun(words: Sequence[str], cards: int, *, legacy: bool = False) -> Launch:
    """Reads the words after `torchrun`, or with `legacy` those after `python -m torch.distributed.launch`."""
    flags = read_flags("torchrun", words, _TORCHRUN_SWITCHES, ("nproc_per_node", "nnodes"))
    each, machines = flags.values.get("nproc_per_node", "1"), flags.values.get("nnodes", "1")
    local = cards if each in ("auto", "gpu") else count("--nproc_per_node", each)
    # Of an elastic range MIN:MAX, the fewest machines leave the largest shards.
    ranks = local * count("--nnodes", machines.partition(":")[0])
    added = ("--local-rank=0",) if legacy and "use_env" not in flags.values else ()
    return Launch("torchrun", flags, ranks, local, added)


def deepspeed(words: Sequence[str], folder: str, cards: int) -> Launch:
    """Reads the words after `deepspeed`."""
    flags = read_flags("deepspeed", words, _DEEPSPEED_SWITCHES, _DEEPSPEED_COUNTS)
    values = flags.values
    hostfile = values.get("hostfile") or values.get("H")
    slots = (_read_hostfile(os.path.join(folder, hostfile)) if hostfile else {}) or {"localhost": cards}
    if included := values.get("include") or values.get("i"):
        slots = {host: named or slots.get(host, cards) for host, named in _read_filter(included).items()}
    for host, named in _read_filter(values.get("exclude") or values.get("e") or "").items():
        slots[host] = slots.get(host, 0) - named if named else 0
    counts = [number for number in slots.values() if number > 0]
    if not counts:
        raise bad_command("`--exclude` leaves no card.", "Set `gpu.count` to the cards that the machine has.")
    if (machines := values.get("num_nodes", "-1")) != "-1":
        counts = (counts * count("--num_nodes", machines))[: int(machines)]
    if (each := values.get("num_gpus", values.get("num_accelerators", "-1"))) != "-1":
        counts = [count("--num_gpus", each)] * len(counts)
    return Launch("deepspeed", flags, sum(counts), counts[0], () if "no_local_rank" in values else ("--local_rank=0",))


def _read_filter(text: str) -> dict[str, int]:
    """Each host of `a:0,1@b` with the number of cards that it names, which is 0 for all."""
    parts = (part.partition(":") for part in text.split("@") if part)
    return {host: len(cards.split(",")) if cards else 0 for host, _, cards in parts}


def _read_hostfile(path: str) -> dict[str, int]:
    try:
        with open(path, errors="replace") as file:
            return {host: int(slots) for host, slots in re.findall(r"^\s*([^#\s]+)\s+slots=(\d+)", file.read(), re.M)}
    except OSError as error:
        remedy = "Correct the path, or give `--num_nodes` and `--num_gpus` in its place."
        raise bad_command(f"The hostfile {path} cannot be read: {error.strerror}.", remedy) from None
