"""Really runs the job that a config describes, on the mock GPU, and prints its memory as JSON.

Usage: tools/mockcuda/run PYTHON tools/reference/measure.py CONFIG

After a failure, the peaks are those on a card without limit.
"""

import argparse
import json
import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from tools.reference.real.case import UNLIMITED_MIB, Case, mebibytes
from tools.reference.real.gate import search_gate
from tools.reference.real.trial import preload, trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--snapshot", help="write every allocation, for pytorch.org/memory_viz")
    parser.add_argument("--batch-size", type=int, help="replace the config's batch size")
    parser.add_argument("--memory", type=mebibytes, help="replace the card's capacity, such as 8000MiB")
    parser.add_argument("--unlimited", dest="memory", action="store_const", const=UNLIMITED_MIB, help="no capacity")
    parser.add_argument("--no-rerun", action="store_true", help="after a failure, give the peaks until then")
    parser.add_argument("--gate", action="store_true", help="search for the verdict and the largest safe batch")
    options = parser.parse_args()
    case = Case.load(options.config)
    if missing := case.missing_files():
        sys.exit(f"{missing[0]} is missing; tools/reference/README.md says where it comes from")
    if options.batch_size:
        case = case.with_batch_size(options.batch_size)
    preload(case)
    if options.gate:
        print(json.dumps(search_gate(case)))
        return
    result = trial(case, options.memory, options.snapshot)
    if result["failure"] and not options.no_rerun:
        result = {**trial(case, UNLIMITED_MIB), "failure": result["failure"]}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
