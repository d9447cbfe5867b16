"""Holds oomcheck's verdict against the mock GPU's outcome, on cards within 15% of each job's need.

Usage: PYTHON -m tools.reference.trials [PATTERN...]

The outcomes are in trials.json, which `record_trials` writes. Exits 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path
from typing import Any, NamedTuple

import oomcheck
from tools.reference.real.case import case_named
from tools.zoo import answers
from tools.zoo.catalogue import matches

PATH = Path(__file__).with_name("trials.json")
MOST_FALSE_ALARMS, LEAST_CLEAR_FITS = 0.02, 0.95


class Trial(NamedTuple):
    job: str
    capacity_mib: int
    survives: bool
    spare: bool
    """Whether it also survives on 90% of the card."""
    verdict: str
    reason: str

    @property
    def truth(self) -> str:
        return "has 10% to spare" if self.spare else "survives" if self.survives else "overflows"

    @property
    def wrong(self) -> bool:
        return self.verdict != "fits" if self.spare else self.verdict in ("unknown", "oom" if self.survives else "fits")


class Figure(NamedTuple):
    what: str
    times: int
    of: int
    target: str
    met: bool


def run_job(name: str, job: dict[str, Any]) -> list[Trial]:
    trials = []
    for capacity, survives, spare in job["trials"]:
        overrides = {**job["overrides"], "gpu.memory": f"{capacity}MiB"}
        result = oomcheck.check(case_named(job["case"]), overrides, search=False, remedies=False)
        trials.append(trial := Trial(name, capacity, survives, spare, result.verdict, result.reason))
        if trial.wrong:
            print(f"{name} on {capacity} MiB (needs {job['need_mib']}) {trial.truth}; {trial.verdict}: {trial.reason}")
    return trials


def figures(trials: list[Trial]) -> list[Figure]:
    overflowing = [trial.verdict for trial in trials if not trial.survives]
    surviving = [trial.verdict for trial in trials if trial.survives]
    roomy = [trial.verdict for trial in trials if trial.spare]
    missed, alarms, clear = overflowing.count("fits"), surviving.count("oom"), roomy.count("fits")
    few_alarms = not alarms or alarms < MOST_FALSE_ALARMS * len(surviving)
    unknown = sum(trial.verdict == "unknown" for trial in trials)
    return [
        Figure("`fits`, and the mock GPU overflows", missed, len(overflowing), "never", not missed),
        Figure("`tight`, and the mock GPU overflows", overflowing.count("tight"), len(overflowing), "", True),
        Figure("`oom`, and the mock GPU survives", alarms, len(surviving), "under 2%", few_alarms),
        Figure(
            "`fits`, when it has 10% to spare",
            clear,
            len(roomy),
            "at least 95%",
            clear >= LEAST_CLEAR_FITS * len(roomy),
        ),
        Figure("`unknown`", unknown, len(trials), "never", not unknown),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="parts of job names, or globs")
    patterns = parser.parse_args().patterns
    jobs = {name: job for name, job in answers.load(PATH).items() if not patterns or matches(name, patterns)}
    if not jobs:
        parser.error("no job matches")
    totals = figures([trial for name, job in jobs.items() for trial in run_job(name, job)])
    for figure in totals:
        print(f"{figure.what}: {figure.times} of {figure.of} (target: {figure.target or 'none'})")
    sys.exit(not all(figure.met for figure in totals))


if __name__ == "__main__":
    main()
