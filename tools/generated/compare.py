"""Checks a generated script in three ways, and says where a shortcut changed the answer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oomcheck.result import Result
from tools.generated.recipe import Recipe
from tools.generated.source import passes_of, source_of

Check = Callable[[dict[str, Any]], Result]

WAYS: dict[str, dict[str, Any]] = {
    "traced": {"rehearse": "all", "hollow_calls": False},
    "hollow": {"rehearse": "all"},
    "jumps": {"rehearse": 20},
}
"""Each takes one more shortcut than the one before, and is held against the first that has a figure."""
LOWEST, HIGHEST = 0.99, 1.05
KINDS = ("under", "unknown", "steps", "epochs", "over", "doubt")
FAILURES = ("under", "unknown", "steps", "epochs")
"""The other kinds err on the safe side, and are only counted."""


@dataclass(frozen=True)
class Finding:
    way: str
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.way}: {self.kind}: {self.detail}"


def check_each_way(recipe: Recipe, folder: Path, check: Check) -> dict[str, Result]:
    (folder / "train.py").write_text(source_of(recipe))
    config = {"command": "python train.py", "folder": str(folder), "gpu": "a100-40gb"}
    return {way: check({**config, **keys}) for way, keys in WAYS.items()}


def findings(recipe: Recipe, results: dict[str, Result]) -> list[Finding]:
    found: list[Finding] = []
    peaks: list[int] = []
    for way, result in results.items():
        found += [Finding(way, kind, detail) for kind, detail in _faults(recipe, result, peaks).items()]
        if result.peak_allocated_bytes:
            peaks.append(result.peak_allocated_bytes)
    return found


def _faults(recipe: Recipe, result: Result, earlier_peaks: list[int]) -> dict[str, str]:
    peak, run = result.peak_allocated_bytes, result.run
    if peak is None or run is None:
        return {"unknown": result.reason}
    faults = {}
    if earlier_peaks:
        truest = earlier_peaks[0]
        if peak < LOWEST * truest and not result.doubts:
            faults["under"] = f"{peak / truest - 1:+.1%}, {peak:,} for {truest:,}"
        elif peak > HIGHEST * truest:
            faults["over"] = f"{peak / truest - 1:+.1%}, {peak:,} for {truest:,}"
    if result.doubts:
        faults["doubt"] = result.doubts[0]
    if run.steps != recipe.steps:
        faults["steps"] = f"{run.steps} for {recipe.steps}"
    if (epochs := passes_of(recipe)) and run.epochs != epochs:
        faults["epochs"] = f"{run.epochs} for {epochs}"
    return faults
