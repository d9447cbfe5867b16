"""Measures on a real GPU what the mock GPU cannot tell, and writes one JSON file.

Usage: PYTHON -m tools.measure_card [PART...]

All parts but `cases` need only torch, and none needs the network. Use an idle card; CUDA_VISIBLE_DEVICES picks it.
Exits 1 if a part was cut short or a measurement failed, and 2 if there is no GPU.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from tools.measure_card import cases, context, convolutions, jobs, operators, recurrent, workspaces
from tools.measure_card.isolation import Part, isolated

SCHEMA_VERSION = 1
DEFAULT_SECONDS = 450
"""Leaves half a minute of the 8 for importing torch."""
PARTS: dict[str, tuple[Part, int]] = {
    "context": (context.lazy, 1),
    "eager-context": (context.eager, 1),
    "recurrent": (recurrent.measure, 2),
    "convolution": (convolutions.roomy, 2),
    "benchmarked-convolution": (convolutions.benchmarked, 2),
    "cramped-convolution": (convolutions.cramped, 2),
    "attention": (workspaces.attention, 2),
    "ctc": (workspaces.ctc, 1),
    "fourier": (workspaces.fourier, 1),
    "sparse": (workspaces.sparse, 1),
    "operators": (operators.own, 2),
    "opinfo": (operators.opinfo, 4),
    "job-contexts": (jobs.contexts, 2),
    "jobs": (jobs.least_rooms, 7),
    "zoo": (jobs.zoo, 7),
    "cases": (cases.measure, 7),
}
"""Each with its share of the time. What a part leaves over goes to those after it."""
_ALONE = ("context", "eager-context", "job-contexts", "cases")
"""These read what the whole card holds."""


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--output", type=Path, default=Path("card.json"), help="default: card.json")
    parser.add_argument("--seconds", type=float, default=DEFAULT_SECONDS, help="the time for all parts together")
    parser.add_argument("--workers", type=int, default=1, help="processes that share a part, on a large card")
    parser.add_argument("--quick", action="store_true", help="only the first point of each grid, to try the command")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    if not (options.seconds > 0 and options.workers > 0):
        parser.error("--seconds and --workers must be above 0")
    if options.output.is_dir() or not options.output.parent.is_dir():
        parser.error(f"--output {options.output} must name a file in a folder that exists")
    return options


def main() -> int:
    options = _options()
    deadline = time.monotonic() + options.seconds
    card = isolated(context.describe, options.seconds, most=1)
    if not card["rows"]:
        print(f"No GPU could be used: {card['stopped']}. This needs a CUDA build of torch and a card.", file=sys.stderr)
        return 2
    found: dict[str, Any] = {"schema_version": SCHEMA_VERSION, "card": card["rows"][0], "parts": {}}
    waiting = [name for name in PARTS if name in (options.parts or PARTS)]
    whole = True
    for index, name in enumerate(waiting):
        part, share = PARTS[name]
        seconds = (deadline - time.monotonic()) * share / sum(PARTS[later][1] for later in waiting[index:])
        workers = 1 if name in _ALONE else options.workers
        found["parts"][name] = result = isolated(part, seconds, 1 if options.quick else None, workers)
        options.output.write_text(json.dumps(found) + "\n")
        failed = sum("error" in row for row in result["rows"])
        whole = whole and not failed and not result["stopped"]
        stopped = f"; stopped: {result['stopped']}" if result["stopped"] else ""
        print(f"{name}: {len(result['rows']) - failed} measured, {failed} failed, {result['seconds']} s{stopped}")
    print(f"Wrote {options.output}")
    return 0 if whole else 1


if __name__ == "__main__":
    sys.exit(main())
