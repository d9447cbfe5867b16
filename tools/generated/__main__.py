"""Checks generated scripts and prints the tally. Exits 1 if a check understates, fails or miscounts the run.

Usage: PYTHON -m tools.generated [--count N] [--seed S] [--show]
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from oomcheck.config import load_config
from oomcheck.result import Result
from oomcheck.worker.client import Tracer
from oomcheck.workloads.answer import answer
from oomcheck.workloads.study import Study
from tools.generated.compare import FAILURES, KINDS, WAYS, check_each_way, findings
from tools.generated.recipe import draw
from tools.generated.source import source_of


def main(seeds: range) -> bool:
    tally, clean = Counter[tuple[str, str]](), 0
    seconds: list[float] = []
    with Tracer() as tracer, tempfile.TemporaryDirectory() as folder:

        def check(config: dict[str, Any]) -> Result:
            started = time.monotonic()
            result = answer(Study(tracer), load_config(config), search=False, remedies=False, details=False)
            seconds.append(time.monotonic() - started)
            return result

        for seed in seeds:
            recipe = draw(seed)
            found = findings(recipe, check_each_way(recipe, Path(folder), check))
            tally.update((each.way, each.kind) for each in found)
            clean += not found
            mark = "MISS" if any(each.kind in FAILURES for each in found) else "note" if found else "ok"
            times = " ".join(f"{each:4.1f}s" for each in seconds[-len(WAYS) :])
            print(f"{mark:4} {seed:5} {times} {recipe}", *found, sep="\n    ", flush=True)
    print(f"\n{len(seeds)} scripts, {clean} with no finding")
    print(" " * 6, *(f"{kind:>7}" for kind in KINDS))
    for way in WAYS:
        print(f"{way:6}", *(f"{tally[way, kind]:7}" for kind in KINDS))
    return not any(kind in FAILURES for _, kind in tally)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Checks generated scripts with and without shortcuts.")
    parser.add_argument("--count", type=int, default=500, help="how many scripts")
    parser.add_argument("--seed", type=int, default=0, help="that of the first script; the others count up from it")
    parser.add_argument("--show", action="store_true", help="print the script of that seed, and check nothing")
    arguments = parser.parse_args()
    if arguments.show:
        print(source_of(draw(arguments.seed)), end="")
    else:
        sys.exit(not main(range(arguments.seed, arguments.seed + arguments.count)))
