"""`answers.json.gz`: the mock GPU's events for each variant of each case, or why PyTorch refuses that variant.

It is recorded with torch 2.14. `answers-RELEASE.json.gz` holds the variants that the tests run, for another release.
"""

import gzip
import json
from collections.abc import Sequence
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any

from tools.mockcuda.history import Event
from tools.reference.sequences.alignment import token

RELEASE = ".".join(version("torch").split(".")[:2])
"""Of the installed torch."""
USUAL_RELEASE = "2.14"
TESTED = ("float32:contiguous", "autocast:strided")
_USUAL = Path(__file__).with_name("answers.json.gz")
PATH = _USUAL if RELEASE == USUAL_RELEASE else _USUAL.with_name(f"answers-{RELEASE}.json.gz")
CARD = "a100-80gb"

Answers = dict[str, list[Event] | str]


def variant_name(case: str, dtype: str, contiguous: bool) -> str:
    return f"{case}:{dtype}:{'contiguous' if contiguous else 'strided'}"


def peak(events: Sequence[Event]) -> int:
    """The most bytes alive at once, with each tensor rounded up to 512."""
    return 512 * max(accumulate(map(token, events), initial=0))


def load() -> Answers:
    """Those of the installed release, or if it has none, the usual ones."""
    stored = json.loads(gzip.decompress((PATH if PATH.exists() else _USUAL).read_bytes()))
    return {name: entry if isinstance(entry, str) else _unpack(entry) for name, entry in stored.items()}


def save(answers: Answers) -> None:
    stored = {name: entry if isinstance(entry, str) else _pack(entry) for name, entry in sorted(answers.items())}
    PATH.write_bytes(gzip.compress(json.dumps(stored, separators=(",", ":")).encode(), mtime=0))


def _pack(events: list[Event]) -> list[Any]:
    """An allocation is its size and operator, and a free is the index of its allocation."""
    places = {event.number: index for index, event in enumerate(events) if event.size > 0}
    return [[event.size, event.operator] if event.size > 0 else places[event.number] for event in events]


def _unpack(rows: list[Any]) -> list[Event]:
    return [
        Event(row, -rows[row][0], 0, rows[row][1]) if isinstance(row, int) else Event(index, row[0], 0, row[1])
        for index, row in enumerate(rows)
    ]
