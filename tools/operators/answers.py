"""`answers.json.gz`: the mock GPU's events for each variant of each case, or why PyTorch refuses that variant."""

import gzip
import json
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from tools.mockcuda.history import Event
from tools.reference.sequences.alignment import token

PATH = Path(__file__).with_name("answers.json.gz")
CARD = "a100-80gb"

Answers = dict[str, list[Event] | str]


def variant_name(case: str, dtype: str, contiguous: bool) -> str:
    return f"{case}:{dtype}:{'contiguous' if contiguous else 'strided'}"


def peak(events: Sequence[Event]) -> int:
    """The most bytes alive at once, with each tensor rounded up to 512."""
    return 512 * max(accumulate(map(token, events), initial=0))


def load() -> Answers:
    stored = json.loads(gzip.decompress(PATH.read_bytes())) if PATH.exists() else {}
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
