"""Holds oomcheck's verdict against the mock GPU's outcome, on cards within 15% of each job's need.

Usage: PYTHON -m tools.reference.trials [PATTERN...]

The outcomes are in trials.json, which `record_trials` writes. Exits 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import oomcheck
from tools.reference.real.case import CASES
from tools.zoo import answers
from tools.zoo.catalogue import matches

PATH = Path(__file__).with_name("trials.json")
MOST_FALSE_ALARMS, LEAST_CLEAR_FITS = 0.02, 0.95


class Trial(NamedTuple):
    verdict: str
    survives: bool
    spare: bool
    """Whether it also survives on 90% of the card."""


def run_trials(patterns: list[str]) -> list[Trial]:
    trials = []
    for name, job in answers.load(PATH).items():
        if patterns and not matches(name, patterns):
            continue
        for capacity, survives, spare in job["trials"]:
            overrides = {**job["overrides"], "gpu.memory": f"{capacity}MiB"}
            result = oomcheck.check(CASES / f"{job['case']}.yaml", overrides, search=False, remedies=False)
            trials.append(Trial(result.verdict, survives, spare))
            wrong = result.verdict != "fits" if spare else result.verdict == ("oom" if survives else "fits")
            if wrong or result.verdict == "unknown":
                truth = "has 10% to spare" if spare else "survives" if survives else "overflows"
                print(f"{name} on {capacity} MiB (needs {job['need_mib']}) {truth}; {result.verdict}: {result.reason}")
    return trials


def report(trials: list[Trial]) -> bool:
    overflowing = [trial.verdict for trial in trials if not trial.survives]
    surviving = [trial.verdict for trial in trials if trial.survives]
    roomy = [trial.verdict for trial in trials if trial.spare]
    unknown = sum(trial.verdict == "unknown" for trial in trials)
    print(f"{len(trials)} trials on the mock GPU, {unknown} with no verdict")
    print(f"`fits` though it overflows: {overflowing.count('fits')} of {len(overflowing)} (target: never)")
    print(f"`tight` though it overflows: {overflowing.count('tight')} of {len(overflowing)}")
    print(f"`oom` though it survives: {surviving.count('oom')} of {len(surviving)} (target: under 2%)")
    print(f"`fits` when it has 10% to spare: {roomy.count('fits')} of {len(roomy)} (target: at least 95%)")
    return (
        not unknown
        and "fits" not in overflowing
        and surviving.count("oom") < MOST_FALSE_ALARMS * len(surviving)
        and roomy.count("fits") >= LEAST_CLEAR_FITS * len(roomy)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="parts of job names, or globs")
    sys.exit(not report(run_trials(parser.parse_args().patterns)))


if __name__ == "__main__":
    main()
