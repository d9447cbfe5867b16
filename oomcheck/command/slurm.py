"""What a Slurm job asks for, from its `#SBATCH` lines and its flags. The names follow sbatch(1) and srun(1)."""

import argparse
import contextlib
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from oomcheck.command.command import MOST_TRAININGS, bad_command

_COUNTED = (
    ("nodes", "-N"), ("ntasks", "-n"), ("ntasks-per-node", "--tasks-per-node"), ("gres",), ("gpus", "-G"),
    ("gpus-per-node",), ("gpus-per-task",), ("cpus-per-task", "-c"), ("mem",), ("mem-per-gpu",), ("mem-per-cpu",),
    ("job-name", "-J"), ("array", "-a"), ("chdir", "-D"), ("wrap",),
)  # fmt: skip
_IGNORED = (
    "-A --account -C --constraint -d --dependency -e --error -m --distribution -o --output -p --partition -q --qos "
    "-t --time -w --nodelist -x --exclude --cpu-bind --cpu_bind --gpu-bind --export --jobid --mpi --wait "
    "-b --begin -i --input -L --licenses -M --clusters --comment --cores-per-socket --cpus-per-gpu --gres-flags --hint "
    "--mail-type --mail-user --open-mode --reservation --signal --threads-per-core --time-min --tmp"
)
"""Other flags whose value may be a word of its own."""
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class SlurmJob(NamedTuple):
    flags: argparse.Namespace
    words: list[str]
    """The script or the program, with its arguments."""

    @property
    def nodes(self) -> int:
        tasks, each = _number(self.flags.ntasks), _number(self.flags.ntasks_per_node)
        return _number(self.flags.nodes) or (-(-tasks // each) if tasks and each else 1)

    @property
    def tasks_per_node(self) -> int:
        return _number(self.flags.ntasks_per_node) or -(-(_number(self.flags.ntasks) or 1) // self.nodes)

    @property
    def cards(self) -> tuple[str, int] | None:
        """The kind of card, or "" for any, and how many a node has. None if the job asks for no card."""
        flags = self.flags
        resources = (each.partition(":") for each in (flags.gres or "").split(","))
        generic = next((rest or "1" for name, _, rest in resources if name == "gpu"), None)
        shares = (generic, 1), (flags.gpus_per_node, 1), (flags.gpus_per_task, self.tasks_per_node)
        for text, share in (*shares, (flags.gpus, 1 / self.nodes)):
            if text:
                kind, _, count = text.rpartition(":") if text.rpartition(":")[2].isdecimal() else (text, "", "1")
                return kind, max(round(int(count) * share), 1)
        return None

    @property
    def memory(self) -> int | None:
        """The bytes of main memory on a node, or None if not known, as with `--mem=0`, which asks for all of it."""
        processors = self.tasks_per_node * (_number(self.flags.cpus_per_task) or 1)
        shares = (self.flags.mem, 1), (self.flags.mem_per_gpu, self.cards[1] if self.cards else 1)
        for text, share in (*shares, (self.flags.mem_per_cpu, processors)):
            if size := re.fullmatch(r"(\d+)([KMGT]?)B?", (text or "").upper()):
                return int(size[1]) * _UNITS[size[2] or "M"] * share or None
        return None

    @property
    def array(self) -> list[int]:
        """The tasks of a job array such as `0-6:2,9%4`, or none. Raises InputError if they are too many to check."""
        parts = re.findall(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", (self.flags.array or "").partition("%")[0])
        spans = [range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in parts]
        if (count := sum(map(len, spans))) > MOST_TRAININGS:
            raise bad_command(
                f"The job is an array of {count:,} tasks, and {MOST_TRAININGS} at most are checked.",
                "Name the heaviest, as in `sbatch --array=0,7 FILE`.",
            )
        return [task for span in spans for task in span]

    @property
    def variables(self) -> dict[str, str]:
        """The `SLURM_*` variables of the first node.

        All nodes are called `localhost`, so that nothing looks for another machine.
        """
        tasks, flags = self.nodes * self.tasks_per_node, self.flags
        variables = {
            **dict.fromkeys(("JOB_ID", "JOBID", "ARRAY_JOB_ID"), 1),
            **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), self.nodes),
            **dict.fromkeys(("NTASKS", "NPROCS"), tasks),
            **dict.fromkeys(("NODELIST", "JOB_NODELIST"), ",".join(["localhost"] * self.nodes)),
            **dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0),
            **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), self.cards and self.cards[1]),
            "NTASKS_PER_NODE": self.tasks_per_node,
            "TASKS_PER_NODE": f"{self.tasks_per_node}(x{self.nodes})" if self.nodes > 1 else self.tasks_per_node,
            "CPUS_PER_TASK": flags.cpus_per_task or 1,
            "JOB_NAME": flags.job_name or "job",
            "CPUS_ON_NODE": self.tasks_per_node * (_number(flags.cpus_per_task) or 1),
        }
        return {f"SLURM_{name}": str(value) for name, value in variables.items() if value is not None}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise bad_command(f"Slurm would refuse this job: {message}.", "Correct that flag.")


def read_job(words: Sequence[str], earlier: Sequence[str] = ()) -> SlurmJob:
    """Reads the words after `sbatch` or `srun`. They win over the `earlier` flags."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for name, *others in _COUNTED:
        parser.add_argument(f"--{name}", *others)
    parser.add_argument(*_IGNORED.split(), dest="ignored")
    before = parser.parse_known_args(earlier)[0]  # no script is among them, so an unknown flag's value is passed over
    parser.add_argument("words", nargs=argparse.REMAINDER)
    flags = parser.parse_known_args(words, before)[0]
    return SlurmJob(flags, flags.words)


def directives(path: str) -> list[str]:
    """The flags in a script's `#SBATCH` lines. Slurm reads none after the first command."""
    flags: list[str] = []
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for line in file:
                if line.strip() and not line.lstrip().startswith("#"):
                    break
                if line.startswith("#SBATCH"):
                    with contextlib.suppress(ValueError):  # an open quote
                        flags += shlex.split(line[7:], comments=True)
    except OSError as error:
        raise bad_command(f"The job script {path} cannot be read: {error.strerror}.", "Correct the path.") from None
    return flags


def _number(text: str | None) -> int | None:
    """The number that a flag starts with, as 2 for `2-4`. The fewest nodes leave the largest shards."""
    return int(found[0]) if (found := re.match(r"\d+", text or "")) else None
