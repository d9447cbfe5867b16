"""What is said of the machine outside its own keys: in a name such as `8xh100`, and by a Slurm job."""

import contextlib
import os
import re
from typing import Any

from oomcheck.command import parse_command, slurm
from oomcheck.errors import InputError

_COUNTED_NAME = re.compile(r"\s*(\d+)\s*[x×]\s*(\S.*)", re.IGNORECASE)


def card_in(name: object) -> str:
    """The card that a name such as `8xh100` gives, without their number."""
    return counted[2] if (counted := _COUNTED_NAME.fullmatch(str(name))) else str(name)


def with_machine(keys: dict[str, Any], folder: str) -> dict[str, Any]:
    """The keys with what a name such as `8xh100` and a Slurm job say of the machine.

    The config's own keys win over a Slurm job's.
    """
    gpu, host = keys.get("gpu", {}), keys.get("host", {})
    if not (isinstance(gpu, dict) and isinstance(host, dict)):
        return keys
    if counted := _COUNTED_NAME.fullmatch(str(gpu.get("name"))):
        gpu = {**gpu, "name": counted[2], "count": int(counted[1])}
    if job := _slurm_job(keys, folder):
        kind, count = job.cards or ("", None)
        gpu = {"count": count, **({"name": kind} if kind else {}), **gpu}
        host = {"memory": job.memory, **host}
    return {**keys, **{name: section for name, section in (("gpu", gpu), ("host", host)) if section}}


def _slurm_job(keys: dict[str, Any], folder: str) -> slurm.SlurmJob | None:
    if not re.search("sbatch|srun|slurm", str(keys.get("command"))):
        return None
    with contextlib.suppress(InputError, TypeError):  # the check itself reports what is wrong with the command
        command = parse_command(keys["command"], folder, batch_size=1)
        if command.program in ("sbatch", "srun"):
            job = slurm.read_job(command.arguments)
            has_script = command.program == "sbatch" and job.words
            lines = slurm.directives(os.path.join(folder, job.words[0])) if has_script else []
            return slurm.read_job(command.arguments, lines)
    return None
