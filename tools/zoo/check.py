"""Traces the zoo with oomcheck and holds each peak against the mock GPU's.

Usage: PYTHON -m tools.zoo.check [PATTERN...]

Results are merged into the output file, so a run can be cut and resumed. Exits 1 if a target is missed.
"""

import argparse
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from tools.mockcuda.forks import ForkFailed, in_fork
from tools.reference.real.case import Case
from tools.zoo import answers, totals
from tools.zoo.catalogue import jobs, matches
from tools.zoo.preload import preload

RESULTS = Path(__file__).resolve().parents[2] / "build" / "zoo.json"


def predict(config: dict[str, Any], symbolic: bool) -> dict[str, Any]:
    from oomcheck.errors import OomcheckError
    from tools.reference.sequences.peaks import replayed_peaks
    from tools.reference.sequences.predicted import Prediction

    try:
        prediction = Prediction(Case(config, Path.cwd()), symbolic=symbolic)
        allocated, reserved = replayed_peaks(event for _, events in prediction.parts() for event in events)
    except Exception as error:
        traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        origin = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: "
        text = " ".join(str(error).split())[:400]
        return {"unknown": text if isinstance(error, OomcheckError) else origin + text}
    trace = prediction.traces[0]
    return {
        "peak_allocated_bytes": allocated,
        "peak_reserved_bytes": reserved,
        "pinned": trace.pinned,
        "assumptions": [str(guess) for guess in trace.guesses if not guess.may_understate],
        "doubts": [str(guess) for guess in trace.doubts],
    }


def check(chosen: dict[str, dict[str, Any]], known: dict[str, dict[str, Any]], options: argparse.Namespace) -> None:
    preload("tools.reference.sequences.predicted", "oomcheck.model_script.traced")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name, config in chosen.items():
        started, job = time.monotonic(), partial(predict, config, not options.concrete)
        try:
            result = in_fork(job, seconds=options.seconds, quiet=not options.verbose)
        except ForkFailed as failure:
            result = {"unknown": f"the trace {failure}"}
        result["seconds"] = round(time.monotonic() - started, 1)
        answers.save({**answers.load(options.output), name: result}, options.output)
        print(f"{name:45} {result['seconds']:5.1f}s {totals.describe(known.get(name, {}), result)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="parts of job names, or globs")
    parser.add_argument("--only", nargs="+", choices=totals.OUTCOMES, help="only jobs whose last outcome was this")
    parser.add_argument("--every", type=int, default=1, help="take every Nth job, for a quick sample")
    parser.add_argument("--seconds", type=float, default=60, help="processor time allowed for a job")
    parser.add_argument("--concrete", action="store_true", help="trace without symbols")
    parser.add_argument("--verbose", action="store_true", help="show the jobs' own output and tracebacks")
    parser.add_argument("--output", type=Path, default=RESULTS)
    parser.add_argument("--report", action="store_true", help="run nothing; print the totals of the output file")
    options = parser.parse_args()
    known, earlier = answers.load(), answers.load(options.output)
    if not options.report:
        chosen = [
            (name, config)
            for name, config in jobs(options.patterns).items()
            if known.get(name, {}).get("status") != "invalid"
            and (not options.only or totals.outcome(known.get(name, {}), earlier.get(name)) in options.only)
        ]
        check(dict(chosen[:: options.every]), known, options)
    if options.patterns:
        known = {name: answer for name, answer in known.items() if matches(name, options.patterns)}
    sys.exit(not totals.report(known, answers.load(options.output)))


if __name__ == "__main__":
    main()
