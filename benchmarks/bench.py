"""What every benchmark needs: a scratch folder, timed commands, and the form of a result."""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import Usage, measure

JOBS = Path(__file__).resolve().with_name("jobs")


@dataclass(frozen=True)
class Row:
    label: str
    wall: float
    processor: float
    resident_mib: float
    result: str = ""
    target: str = ""
    met: bool | None = None

    @classmethod
    def of(cls, label: str, usage: Usage, result: str = "", target: str = "", met: bool | None = None) -> "Row":
        return cls(
            label, round(usage.wall, 2), round(usage.processor, 2), round(usage.resident_mib), result, target, met
        )


@dataclass(frozen=True)
class Bench:
    folder: Path
    repeats: int

    def new_cache(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def oomcheck(self, config: Path, *flags: str, cache: Path | None = None) -> Usage:
        """A whole `oomcheck run`, with an empty cache unless one is given."""
        command = [sys.executable, "-m", "oomcheck", "run", config, "--format", "json", *flags]
        return measure(command, {"OOMCHECK_CACHE_DIR": str(cache or self.new_cache())}, answers=(0, 1))

    def medians(self, *runs: Callable[[], Usage]) -> list[Usage]:
        """Takes turns between the runs, so that a change in the machine's load falls on all alike."""
        rounds = [[run() for run in runs] for _ in range(self.repeats)]
        return [sorted(usages)[len(usages) // 2] for usages in zip(*rounds, strict=True)]


def peak_mib(usage: Usage) -> float:
    return json.loads(usage.output)["peak_allocated_bytes"] / 2**20


def summary(usage: Usage) -> str:
    report = json.loads(usage.output)
    size = report["max_safe_batch_size"]
    return f"`{report['verdict']}`" + ("" if size is None else f", largest safe batch {size}")
