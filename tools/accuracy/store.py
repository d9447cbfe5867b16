"""The latest results of each part, in results/PART.json.

Each entry is stamped with a hash of the code and the input that made it. A run measures only the entries whose stamp is
out of date, so it can be cut and resumed.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from tools.zoo import answers

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path(__file__).with_name("results")
LIBRARIES = ("torch", "torchvision", "transformers", "peft")

Entry = dict[str, Any]
Redo = Literal["stale", "missing", "all"]
REDO: tuple[Redo, ...] = ("stale", "missing", "all")


def digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def versions(names: Iterable[str] = LIBRARIES) -> str:
    return ", ".join(f"{name} {version(name)}" for name in names)


def code_stamp(*patterns: str) -> str:
    """Of the files that match, from the repository's root, and of the libraries."""
    return digest(versions(), *(path.read_text() for pattern in patterns for path in sorted(ROOT.glob(pattern))))


def product_stamp() -> str:
    return code_stamp("oomcheck/**/*.py", "oomcheck/**/*.csv", "tools/reference/*models.py", "tools/reference/hf/*/*")


def load(part: str) -> dict[str, Entry]:
    return answers.load(FOLDER / f"{part}.json")


def save(part: str, entries: dict[str, Entry]) -> None:
    FOLDER.mkdir(exist_ok=True)
    answers.save(entries, FOLDER / f"{part}.json")


def update(part: str, stamps: Mapping[str, str], measure: Callable[[str], Entry], redo: Redo) -> None:
    """Saves after each entry, and drops those that `stamps` does not name. An entry with `skipped` is tried anew."""
    entries = {name: entry for name, entry in load(part).items() if name in stamps}
    for name, stamp in stamps.items():
        entry = entries.get(name)
        if entry is None or "skipped" in entry or redo == "all" or (redo == "stale" and entry["stamp"] != stamp):
            entries[name] = {**measure(name), "stamp": stamp}
            save(part, entries)
    save(part, entries)
