"""Keeps the latest result of each benchmark in results.json, and writes the tables of README.md from them."""

import os
import platform
import re
from collections import defaultdict
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from benchmarks.bench import Row
from benchmarks.targets import BENCHMARKS
from tools import markdown
from tools.zoo import answers

RESULTS = Path(__file__).with_name("results.json")
HEADERS = ("Run", "Wall s", "CPU s", "Peak MiB", "Result", "Target")


def machine() -> str:
    described = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", described.read_text()) if described.exists() else None
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, {platform.system()}, "
        f"Python {platform.python_version()}, torch {version('torch')}, transformers {version('transformers')}"
    )


def table(rows: list[Row]) -> str:
    return markdown.table(
        HEADERS,
        (
            (
                row.label,
                f"{row.wall:.2f}",
                f"{row.processor:.2f}",
                f"{row.resident_mib:,}",
                row.result,
                markdown.target(row.target, row.met),
            )
            for row in rows
        ),
    )


def record(name: str, rows: list[Row], repeats: int, busy_cores: float) -> None:
    """`busy_cores` is what other programs used meanwhile."""
    conditions = f"{machine()}; `--repeats {repeats}`; {'**a busy' if busy_cores > 0.25 else '**a quiet'} machine**"
    results = {**answers.load(RESULTS), name: {"conditions": conditions, "rows": [asdict(row) for row in rows]}}
    answers.save(results, RESULTS)
    names, groups = [name for name in BENCHMARKS if name in results], defaultdict(list)
    for name in names:
        groups[results[name]["conditions"]].append(f"`{name}`")
    notes = "\n".join(f"- {', '.join(group)}: {conditions}." for conditions, group in groups.items())
    every_row = [Row(**row) for name in names for row in results[name]["rows"]]
    markdown.fill(RESULTS.with_name("README.md"), {"results": f"{table(every_row)}\n\nMeasured on:\n\n{notes}"})
