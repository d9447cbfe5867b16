"""Runs `oomcheck run` on a case and holds its report against its recorded answer."""

import json
import re
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tools.reference import lengths

# Percent, by the first word of a case's name: (allocated, reserved).
TOLERANCE, USUAL = {"epoch": (1, 10), "gpu": (3, 10)}, (1, 5)
MEDIAN = {"allocated": 0.25, "reserved": 2}
UNITS = {"MiB": 2**20, "GiB": 2**30}


@dataclass
class Judgement:
    verdict: str = "unknown"
    errors: dict[str, float] = field(default_factory=dict)
    """In percent, of `allocated` and `reserved`, where the answer has them."""
    batch_size: int | None = None
    """The largest safe one, where the answer has it."""
    faults: list[str] = field(default_factory=list)


def family(name: str) -> str:
    return name.partition("-")[0]


def answer(case: Path) -> dict[str, Any]:
    """A script's case is a folder, with one name for every job and one for every answer."""
    name = "answer.json" if case.stem == "job" else f"answers/{case.stem}.json"
    return json.loads((case.parent / name).read_text())


def borrowed_lengths(case: Path) -> Path | None:
    """Where the length file should be, if the case names one that is not in the repository."""
    named = re.search(re.escape(lengths.PREFIX) + r"([\w.-]+)", case.read_text())
    if not named:
        return None
    return beside if (beside := (case.parent / named[0]).resolve()).exists() else lengths.folder() / named[1]


def missing_lengths(case: Path) -> str | None:
    file = borrowed_lengths(case)
    return file.name if file and not file.exists() else None


def predict(case: Path, oomcheck: Sequence[str]) -> dict[str, Any]:
    command = [*oomcheck, "run", str(case), "--format", "json"]
    if file := borrowed_lengths(case):
        command += ["--set", f"data.file={json.dumps(str(file))}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError(error) from None
    if done.returncode not in (0, 1) or not done.stdout.strip():
        said = (
            json.loads(done.stdout)["reason"] if done.returncode == 3 else (done.stderr or done.stdout).strip()[-200:]
        )
        raise ValueError(f"exit {done.returncode}: {said}")
    report = json.loads(done.stdout)
    if (done.returncode == 1) != (report["verdict"] == "oom"):
        raise ValueError(f"exit {done.returncode} with verdict {report['verdict']}")
    return report


def failure_faults(wanted: dict[str, Any] | None, got: dict[str, Any] | None) -> list[str]:
    if not wanted or not got:
        return [] if not wanted and not got else [f"failure {got}, expected {wanted}"]
    faults = []
    if got["epoch"] != wanted["epoch"] or abs(got["step"] - wanted["step"]) > 2:
        faults.append(f"fails at {got['epoch']}:{got['step']}, expected {wanted['epoch']}:{wanted['step']}")
    if wanted["step"] == 0:  # later, which request fails first turns on a few MiB
        amount, unit = wanted["request"].split()
        if abs(got["request_bytes"] / UNITS[unit] / float(amount) - 1) > 0.01:
            faults.append(f"request {got['request_bytes']}, expected {wanted['request']}")
    return faults


def hold_against(name: str, wanted: dict[str, Any], got: dict[str, Any]) -> Judgement:
    result = Judgement(got["verdict"])
    verdict = wanted.get("verdict") or ("oom" if wanted.get("failure") else None)
    if verdict and got["verdict"] != verdict:
        result.faults.append(f"verdict {got['verdict']}, expected {verdict}")
    if "max_safe_batch_size" in wanted:
        truth, result.batch_size = wanted["max_safe_batch_size"], got["max_safe_batch_size"]
        if not int(0.95 * truth) <= got["max_safe_batch_size"] <= int(1.02 * truth):
            result.faults.append("the largest safe batch is off")
    if "failure" in wanted:
        result.faults += failure_faults(wanted["failure"], got["failure"])
    for kind, limit in zip(MEDIAN, TOLERANCE.get(family(name), USUAL), strict=True):
        if (key := f"peak_{kind}_bytes") in wanted:
            result.errors[kind] = 100 * (got[key] / wanted[key] - 1)
            if abs(result.errors[kind]) > limit:
                result.faults.append(f"{kind} is outside {limit}%")
    return result


def judge(case: Path, oomcheck: Sequence[str]) -> Judgement:
    try:
        return hold_against(case.stem, answer(case), predict(case, oomcheck))
    except (ValueError, KeyError, TypeError) as error:
        return Judgement(faults=[f"{type(error).__name__}: {error}"])


def medians(judged: Iterable[tuple[str, Judgement]]) -> dict[str, float]:
    """Of the absolute errors against the mock GPU. Reserved memory over an epoch turns on single requests."""
    errors: dict[str, list[float]] = {kind: [] for kind in MEDIAN}
    for name, result in judged:
        for kind, error in result.errors.items():
            if family(name) != "gpu" and (family(name), kind) != ("epoch", "reserved"):
                errors[kind].append(abs(error))
    return {kind: statistics.median(values) for kind, values in errors.items() if values}
