"""Tries the batch size that oomcheck recommends on the mock GPU, at capacity minus margin.

Usage: PYTHON -m tools.reference.check_recommendation [CONFIG...]      (the default is cases/gate-own-*.yaml)

It must survive, and one 6% larger (at least one more) must fail. Exits 1 otherwise.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

import oomcheck
from tools.reference.real.case import CASES, Case

TOOLS = Path(__file__).resolve().parents[1]
LARGER = 1.06


def survives(path: Path, batch_size: int, capacity_mib: int) -> bool:
    command = [TOOLS / "mockcuda" / "run", sys.executable, TOOLS / "reference" / "measure.py", path, "--no-rerun"]
    options = ["--batch-size", str(batch_size), "--memory", f"{capacity_mib}MiB"]
    done = subprocess.run([*map(str, command), *options], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])["failure"] is None


def holds(path: Path) -> bool:
    case = Case.load(path)
    if "overhead" not in case.section("gpu"):
        raise SystemExit(f"{path} must set gpu.overhead, since the mock GPU has none of its own")
    result = oomcheck.check(path, remedies=False)
    size, capacity = result.max_safe_batch_size, int(case.capacity_mib() - case.margin_mib())
    if not size:
        print(f"MISS {path.stem:36} no recommendation: {result.reason}")
        return False
    larger = max(math.floor(size * LARGER), size + 1)
    outcomes = {tried: survives(path, tried, capacity) for tried in (size, larger)}
    right = outcomes[size] and not outcomes[larger]
    told = ", ".join(f"{tried} {'survives' if survived else 'fails'}" for tried, survived in outcomes.items())
    print(f"{'ok' if right else 'MISS':4} {path.stem:36} at {capacity} MiB, {told}", flush=True)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", type=Path, default=sorted(CASES.glob("gate-own-*.yaml")))
    outcomes = [holds(path) for path in parser.parse_args().configs]
    print(f"{sum(outcomes)} of {len(outcomes)} recommendations hold on the mock GPU")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
