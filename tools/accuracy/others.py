"""oomcheck beside MemTracker, torch-preflight and `accelerate estimate-memory`, on the same jobs."""

import statistics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tools.accuracy import cases, store
from tools.markdown import table
from tools.reference import judge
from tools.reference.real.case import Case

TOOLS = ("oomcheck", "MemTracker", "torch-preflight", "accelerate")
PACKAGES = ("torch", "torch-preflight", "accelerate")

Errors = dict[str, float | str]
"""For each tool, its error in percent or why it has no answer."""


def plain_jobs() -> dict[str, Path]:
    """Cases with a known peak, on one card, whose loop does nothing but train."""

    def plain(case: Case) -> bool:
        extras = {"distributed", "evaluation", "ema", "zero_grad", "set_to_none"}
        return not extras & {*case.config, *case.section("training")}

    known = {name: path for name, path in cases.paths().items() if "peak_allocated_bytes" in judge.answer(path)}
    return {name: path for name, path in known.items() if plain(Case.load(path))}


def run(redo: store.Redo) -> None:
    if not all(map(find_spec, ("torch_preflight", "libcst", "accelerate"))):
        print("The other tools keep their last results. To redo them: pip install torch-preflight accelerate")
        return
    command = [store.ROOT / "tools/mockcuda/run", sys.executable, "-m", "tools.accuracy.ask_others", redo]
    subprocess.run(command, cwd=store.ROOT, check=True)


def met() -> bool:
    return True


def _errors() -> dict[str, Errors]:
    """Where a tool has several ways to estimate a job, the closest counts."""
    ours, errors = cases.judged(), {}
    for name, entry in store.load("others").items():
        if name in ours and "skipped" not in entry:
            truth = judge.answer(cases.paths()[name])["peak_allocated_bytes"]
            errors[name] = {"oomcheck": ours[name].errors.get("allocated", "it gives `unknown`")}
            for tool in TOOLS[1:]:
                said = entry[tool]
                errors[name][tool] = (
                    said if isinstance(said, str) else min((100 * (n / truth - 1) for n in said), key=abs)
                )
    return errors


def _summary(jobs: list[Errors]) -> str:
    rows = []
    for tool in TOOLS:
        if found := [error for job in jobs if not isinstance(error := job[tool], str)]:
            median, close = statistics.median(map(abs, found)), sum(abs(error) <= 5 for error in found)
            span = f"{min(found):+.1f}% to {max(found):+.1f}%"
            rows.append((tool, f"{len(found)} of {len(jobs)}", f"{median:.2f}%", close, span))
        else:
            rows.append((tool, f"0 of {len(jobs)}", "", 0, ""))
    return table(("Tool", "Jobs answered", "Median error", "Within 5%", "Range"), rows)


def blocks() -> dict[str, str]:
    errors, notes, rows = _errors(), dict[str, int](), []
    for name, job in errors.items():
        cells = [
            f"none ({notes.setdefault(f'{tool}: {error}', len(notes) + 1)})"
            if isinstance(error, str)
            else cases.percent(error)
            for tool, error in job.items()
        ]
        rows.append((f"`{name}`", *cells))
    libraries = {entry["versions"] for entry in store.load("others").values() if "versions" in entry}
    parts = [
        f"Measured with {'; '.join(sorted(libraries))}. Against the mock GPU:",
        _summary([job for name, job in errors.items() if judge.family(name) != "gpu"]),
        "Against real cards (the `gpu-*` cases):",
        _summary([job for name, job in errors.items() if judge.family(name) == "gpu"]),
    ]
    each = [
        table(("Case", *TOOLS[1:]), ((name, *theirs) for name, _, *theirs in rows)),
        "\n".join(f"{number}. {note}" for note, number in notes.items()),
    ]
    return {"others": "\n\n".join(parts), "each-other": "\n\n".join(each)}
