"""Programs that stand for a cluster's and a card's own, and for those that would act on another machine."""

import json
import os
import pickle
import shlex
import subprocess
import sys
from collections.abc import Callable

from oomcheck.command import slurm
from oomcheck.command.command import bad_command, every_card
from oomcheck.errors import InputError

FOLDER, CARD = "OOMCHECK_PASS", "OOMCHECK_CARD"
"""Variables: the folder that the processes of a pass share, and the card's name, MiB and number, as JSON."""
REFUSAL, CARD_WAS_READ = "refusal", "card was read"
"""Files in that folder."""
ELSEWHERE = ("ssh", "scp", "pdsh", "docker", "podman", "singularity", "apptainer", "kubectl", "qsub", "bsub", "sudo")
_JOB_FLAGS = "OOMCHECK_SLURM_FLAGS"


def acts_elsewhere(name: str) -> InputError:
    return bad_command(
        f"`{name}` acts outside this check, on another machine or with other rights, so it is not run.",
        "Install oomcheck where the training runs, and give it the command that runs there.",
    )


def _sbatch(words: list[str]) -> None:
    """Runs the job's script here and at once, with Slurm's variables set; for an array, once for each task."""
    job = slurm.read_job(words)
    if not (job.words or job.flags.wrap):
        raise bad_command("`sbatch` is given no script.", "Name the script after its flags.")
    flags = [*(slurm.directives(job.words[0]) if job.words else ()), *words[: len(words) - len(job.words)]]
    script = [os.path.abspath(job.words[0]), *job.words[1:]] if job.words else ["-c", job.flags.wrap]
    job = slurm.read_job(flags)
    os.environ.update(job.variables, SLURM_SUBMIT_DIR=os.getcwd(), **{_JOB_FLAGS: shlex.join(flags)})
    if job.cards:
        cards = ",".join(map(str, range(json.loads(os.environ[CARD])[2] or job.cards[1])))
        os.environ.update(CUDA_VISIBLE_DEVICES=cards, SLURM_JOB_GPUS=cards)
    os.chdir(job.flags.chdir or ".")
    if not (tasks := job.array):
        os.execvp("bash", ["bash", *script])
    for task in tasks:
        about = {"ID": task, "COUNT": len(tasks), "MIN": min(tasks), "MAX": max(tasks)}
        os.environ.update({f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in about.items()})
        if status := subprocess.call(["bash", *script]):
            sys.exit(status)


def _srun(words: list[str]) -> None:
    """Runs the first task, which stands for all."""
    own, job = slurm.read_job(words), slurm.read_job(words, shlex.split(os.environ.get(_JOB_FLAGS, "")))
    if not job.words:
        raise bad_command("`srun` is given no program.", "Name the program after its flags.")
    if own.flags.ntasks and not own.flags.ntasks_per_node:
        job.flags.ntasks_per_node, job.flags.nodes = None, str(min(job.nodes, int(own.flags.ntasks)))
    os.environ.update(job.variables, SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS=job.variables["SLURM_NTASKS"])
    os.execvp(job.words[0], job.words)


def _scontrol(words: list[str]) -> None:
    if words[:1] == ["show"] and words[1:2] and words[1].startswith("hostname"):
        print(*(words[2] if words[2:] else os.environ.get("SLURM_JOB_NODELIST", "localhost")).split(","), sep="\n")


def _nvidia_smi(words: list[str]) -> None:
    """Describes idle cards."""
    name, mebibytes, count = json.loads(os.environ[CARD])
    count = count or int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    query = next((word.partition("=")[2].split(",") for word in words if word.startswith("--query-gpu=")), [])
    lists = "-L" in words or "--list-gpus" in words
    if not count and (lists or "count" in query or query == ["index"]):
        raise every_card("`nvidia-smi` is asked to list the cards, so the command")
    describes = "-q" in words or "--query" in words
    if query or describes:
        open(os.path.join(os.environ[FOLDER], CARD_WAS_READ), "w").close()
    if describes:
        memory = {"Total": mebibytes, "Reserved": 0, "Used": 0, "Free": mebibytes}
        rows = "".join(f"        {row:34}: {size} MiB\n" for row, size in memory.items())
        for index in range(count or 1):
            print(f"GPU 00000000:{index:02X}:00.0\n    FB Memory Usage\n{rows}")
        return
    unit = "" if any("nounits" in word for word in words) else " MiB"
    known = {"name": name, "gpu_name": name, "count": count, "memory.used": f"0{unit}"}
    known |= dict.fromkeys(("memory.total", "memory.free"), f"{mebibytes}{unit}")
    if query and not any("noheader" in word for word in words):
        print(*query, sep=", ")
    for index in range(count or 1):
        fields = [index if field == "index" else known.get(field.strip(), 0) for field in query]
        print(*fields or [f"GPU {index}: {name} (UUID: GPU-{index})"], sep=", ")


def _nothing(words: list[str]) -> None:
    pass


STAND_INS: dict[str, Callable[[list[str]], None]] = {
    "sbatch": _sbatch,
    "srun": _srun,
    "scontrol": _scontrol,
    "nvidia-smi": _nvidia_smi,
    **dict.fromkeys(("module", "ml", "scancel", "squeue"), _nothing),
}


def main() -> None:
    """Runs the stand-in that the first argument names."""
    name, *words = sys.argv[1:]
    try:
        if name not in STAND_INS:
            raise acts_elsewhere(name)
        STAND_INS[name](words)
    except InputError as error:
        with open(os.path.join(os.environ[FOLDER], REFUSAL), "wb") as file:
            pickle.dump(error, file)
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{name}: {error}")
