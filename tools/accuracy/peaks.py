"""Reserved and whole-device peaks that other people measured on real cards, from published/peaks.json.

Each entry has its source, and either the config of its job or why it is `left_out`. Paths in a config are relative to
the repository's root.
"""

import json
import os
import statistics
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

from oomcheck.errors import InputError
from tools.accuracy import store
from tools.accuracy.checker import Check, checker
from tools.markdown import brief, table

PUBLISHED: dict[str, store.Entry] = json.loads((Path(__file__).with_name("published") / "peaks.json").read_text())
TOLERANCE = 0.1
"""That of reserved memory over whole epochs on the mock GPU."""
_FIELDS = ("peak_reserved_bytes", "overhead_bytes", "nvidia_smi_low_bytes", "nvidia_smi_high_bytes", "verdict")


# The reports do not say which CUDA they ran, and before 11.7 it loaded its kernels eagerly.
@mock.patch.dict(os.environ, CUDA_MODULE_LOADING="EAGER")
def measure(check: Check, name: str) -> store.Entry:
    try:
        result = check(PUBLISHED[name]["config"])
    except InputError as error:
        return {"skipped": brief(str(error))}
    if result.verdict == "unknown":
        return {"verdict": "unknown", "reason": brief(result.reason)}
    return {field: getattr(result, field) for field in _FIELDS}


def run(redo: store.Redo) -> None:
    code = store.product_stamp()
    stamps = {name: store.digest(code, json.dumps(job)) for name, job in PUBLISHED.items() if "config" in job}
    with checker() as check:
        store.update("peaks", stamps, lambda name: measure(check, name), redo)


def error(job: store.Entry, found: store.Entry) -> float | None:
    """Only a figure for the whole device holds the context."""
    if job["metric"] == "overflow" or found["verdict"] == "unknown":
        return None
    return (found["peak_reserved_bytes"] + found["overhead_bytes"] * (job["metric"] == "device")) / job["bytes"] - 1


def in_range(job: store.Entry, found: store.Entry) -> bool:
    """A figure that lacks the context is given the catalogue's."""
    shown = job["bytes"] + found["overhead_bytes"] * (job["metric"] != "device")
    return found["nvidia_smi_low_bytes"] <= shown <= found["nvidia_smi_high_bytes"]


def holds(job: store.Entry, found: store.Entry) -> bool:
    """An overflow must be `oom`, a whole device in the printed range, and any other figure within the tolerance."""
    if job["metric"] == "overflow":
        return found["verdict"] == "oom"
    off = error(job, found)
    if off is None or found["verdict"] == "oom":
        return False
    return in_range(job, found) if job["metric"] == "device" else abs(off) <= TOLERANCE


def _results() -> dict[str, store.Entry]:
    return {name: found for name, found in store.load("peaks").items() if "skipped" not in found}


def met() -> bool:
    return all(holds(PUBLISHED[name], found) for name, found in _results().items())


def _summary(names: Iterable[str], results: dict[str, store.Entry]) -> tuple[str, ...]:
    names = list(names)
    pairs = [(PUBLISHED[name], results[name]) for name in names if name in results]
    sized = [pair for pair in pairs if error(*pair) is not None]
    errors = [error(*pair) or 0 for pair in sized]
    return (
        f"{len(pairs)} of {len(names)}",
        f"{statistics.median(errors):+.1%} ({min(errors):+.1%} to {max(errors):+.1%})" if errors else "",
        f"{sum(in_range(*pair) for pair in sized)} of {len(sized)}" if sized else "",
        str(sum(not holds(*pair) for pair in pairs)) if pairs else "",
    )


def _row(name: str, found: store.Entry | None) -> tuple[str, ...]:
    job = PUBLISHED[name]
    start = f"`{name}`", job["metric"], f"{job['bytes'] >> 20:,}" if job["bytes"] else ""
    if found is None:
        return *start, "", "", job.get("left_out", "Not run")
    off = error(job, found)
    span = "" if off is None else f"{found['nvidia_smi_low_bytes'] >> 20:,} to {found['nvidia_smi_high_bytes'] >> 20:,}"
    outcome = f"`{found['verdict']}`" + ("" if holds(job, found) else ", **miss**")
    return *start, "" if off is None else f"{off:+.1%}", span, outcome


def blocks() -> dict[str, str]:
    results = _results()
    sets: dict[tuple[str, str], list[str]] = {}
    for name, job in PUBLISHED.items():
        link = f"[{job['set']}](https://{job['source'].partition(',')[0]})"
        sets.setdefault((link, job["metric"]), []).append(name)
    summary = table(
        ("Source", "Figure", "Run", "Median error (range)", "In the nvidia-smi range", "Misses"),
        [(*key, *_summary(names, results)) for key, names in sets.items()],
    )
    each = table(
        ("Job", "Figure", "Published, MiB", "Error", "nvidia-smi range, MiB", "oomcheck"),
        [_row(name, results.get(name)) for name in PUBLISHED],
    )
    return {"peaks": summary, "each-peak": each}
