"""Times whole processes side by side against oomcheck's speed targets, and writes the table of README.md.

Usage: python -m benchmarks [NAME...]

Exits 1 if a target is missed or a benchmark cannot run.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import page
from benchmarks.bench import Bench
from benchmarks.processes import CommandFailed, unclaimed_seconds
from benchmarks.targets import BENCHMARKS, LIBRISPEECH
from tools.reference import lengths


def foreign_seconds() -> float:
    """The processor time of all other programs so far, give or take a constant."""
    everyone = psutil.cpu_times()
    ours = sum(psutil.Process().cpu_times()[:4]) + sum(unclaimed_seconds)
    return everyone.user + everyone.nice + everyone.system - ours


def run(name: str, options: argparse.Namespace) -> bool:
    started, foreign = time.monotonic(), foreign_seconds()
    try:
        with tempfile.TemporaryDirectory() as folder:
            rows = BENCHMARKS[name](Bench(Path(folder), options.repeats))
    except CommandFailed as failure:
        print(f"{name}: {failure}\n", file=sys.stderr)
        return False
    busy_cores = (foreign_seconds() - foreign) / (time.monotonic() - started)
    print(f"{name}, while other programs used {abs(busy_cores):.1f} cores\n{page.table(rows)}\n", flush=True)
    if not options.no_write:
        page.record(name, rows, options.repeats, busy_cores)
    return all(row.met is not False for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--repeats", type=int, default=3, help="runs of each command; the median counts")
    parser.add_argument("--lengths", type=Path, help=f"a folder with {LIBRISPEECH}; or set {lengths.VARIABLE}")
    parser.add_argument("--no-write", action="store_true", help="only print the results")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}; choose from {', '.join(BENCHMARKS)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    lengths.use(options.lengths)
    outcomes = [run(name, options) for name in options.names or BENCHMARKS]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
