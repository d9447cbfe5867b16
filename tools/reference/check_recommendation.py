"""Tries the batch size that oomcheck recommends on the mock GPU, at capacity minus margin.

Usage: PYTHON -m tools.reference.check_recommendation [CONFIG...]      (the default is cases/gate/gate-own-*.yaml)

It must survive, and one 6% larger (at least one more) must fail. Exits 1 otherwise.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import oomcheck
from tools.reference.real.case import CASES, Case

TOOLS = Path(__file__).resolve().parents[1]
USUAL = sorted(CASES.glob("gate/gate-own-*.yaml"))
LARGER = 1.06


def survives(path: Path, batch_size: int, capacity_mib: int) -> bool:
    command = [TOOLS / "mockcuda" / "run", sys.executable, TOOLS / "reference" / "measure.py", path, "--no-rerun"]
    options = ["--batch-size", str(batch_size), "--memory", f"{capacity_mib}MiB"]
    quiet = {**os.environ, "TORCH_CPP_LOG_LEVEL": "ERROR"}  # the allocator warns of every retry
    done = subprocess.run([*map(str, command), *options], env=quiet, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])["failure"] is None


class Outcome(NamedTuple):
    capacity_mib: int
    tried: list[tuple[int, bool]]
    """The recommended batch size and the larger one, and whether each survives. Empty with no recommendation."""

    @property
    def holds(self) -> bool:
        return [survived for _, survived in self.tried] == [True, False]

    def __str__(self) -> str:
        told = ", ".join(f"{size} {'survives' if survived else 'fails'}" for size, survived in self.tried)
        return told or "no recommendation"


def try_recommendation(path: Path) -> Outcome:
    case = Case.load(path)
    if "overhead" not in case.section("gpu"):
        raise SystemExit(f"{path} must set gpu.overhead, since the mock GPU has none of its own")
    size = oomcheck.check(path, remedies=False).max_safe_batch_size
    capacity = int(case.capacity_mib() - case.margin_mib())
    sizes = (size, max(math.floor(size * LARGER), size + 1)) if size else ()
    outcome = Outcome(capacity, [(tried, survives(path, tried, capacity)) for tried in sizes])
    print(f"{'ok' if outcome.holds else 'MISS':4} {path.stem:36} at {capacity} MiB, {outcome}", flush=True)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", type=Path, default=USUAL)
    outcomes = [try_recommendation(path).holds for path in parser.parse_args().configs]
    print(f"{sum(outcomes)} of {len(outcomes)} recommendations hold on the mock GPU")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
