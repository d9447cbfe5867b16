"""Holds oomcheck's allocated peak for each trap against the mock GPU's.

Usage: PYTHON -m tools.traps.check [--scripts] [NAME or KIND...]

Each runs as a `model` config, or with `--scripts` as a plain script.
Exits 1 if a trap's outcome is not the expected one.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from oomcheck.config import load_config
from oomcheck.result import Result
from oomcheck.worker.client import Tracer
from oomcheck.workloads.answer import answer
from oomcheck.workloads.study import Study
from tools.traps.base import Trap, every_trap
from tools.traps.record import ANSWERS, AS_RECORDED, USUAL
from tools.traps.scripts import script_config

LOWEST, HIGHEST = 0.97, 1.10


def answers() -> dict[str, int]:
    return {
        name: peak for file in (USUAL, ANSWERS) if file.exists() for name, peak in json.loads(file.read_text()).items()
    }


def outcome(result: Result, peak: int) -> str:
    if result.peak_allocated_bytes is None:
        return "unknown"
    ratio = result.peak_allocated_bytes / peak
    return "doubt" if result.doubts else "under" if ratio < LOWEST else "over" if ratio > HIGHEST else "close"


def is_expected(found: str, trap: Trap, *, as_script: bool) -> bool:
    """An upper bound may be met exactly. So may a doubt's answer in a script, which has its data and runs its steps."""
    return found == trap.expected or (found == "close" and (as_script or trap.expected == "over"))


def main(chosen: list[str], *, as_script: bool) -> bool:
    os.environ.update(AS_RECORDED)
    peaks, outcomes, missed = answers(), Counter[str](), 0
    with Tracer() as tracer, tempfile.TemporaryDirectory() as folder:
        for name, trap in every_trap().items():
            if chosen and name not in chosen and trap.factory.split(":")[0].rpartition(".")[2] not in chosen:
                continue
            started = time.monotonic()
            config = load_config(script_config(trap, Path(folder)) if as_script else trap.config(Path(folder)))
            result = answer(Study(tracer), config, search=False, remedies=False, details=False)
            found, error = outcome(result, peaks[name]), (result.peak_allocated_bytes or 0) / peaks[name] - 1
            holds = is_expected(found, trap, as_script=as_script)
            outcomes[found] += 1
            missed += not holds
            said = "" if holds else next(iter(result.doubts), result.reason)
            seconds = time.monotonic() - started
            print(f"{'ok' if holds else 'MISS':4} {name:28} {seconds:4.1f}s {found:7} {error:+7.1%} {said}", flush=True)
    print(", ".join(f"{count} {found}" for found, count in outcomes.most_common()), f"({missed} not as expected)")
    return not missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Holds each trap's allocated peak against the mock GPU's.")
    parser.add_argument("chosen", nargs="*", metavar="NAME or KIND")
    parser.add_argument("--scripts", action="store_true", help="run each as a plain script")
    arguments = parser.parse_args()
    sys.exit(not main(arguments.chosen, as_script=arguments.scripts))
