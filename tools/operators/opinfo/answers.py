"""`answers.json.gz`: what the mock GPU allocated for each call of each operator, or why it ran none."""

import gzip
import json
from pathlib import Path
from typing import NamedTuple

from tools.mockcuda.history import Event

PATH = Path(__file__).with_name("answers.json.gz")
LEAST_EXACT = 0.95
"""The share of the operators that the mock GPU runs which must be exact."""

Row = tuple[int, str]
"""The bytes of an allocation, negative for a free, and the calls that led to it."""


class Answer(NamedTuple):
    scale: int
    forward: list[Row]
    backward: list[Row]


Answers = dict[str, dict[str, Answer] | str]


def events(rows: list[Row]) -> list[Event]:
    return [Event(number, size, 0, operator) for number, (size, operator) in enumerate(rows)]


def load() -> Answers:
    stored = json.loads(gzip.decompress(PATH.read_bytes())) if PATH.exists() else {}
    return {
        name: entry if isinstance(entry, str) else {call: Answer(*answer) for call, answer in entry.items()}
        for name, entry in stored.items()
    }


def save(answers: Answers) -> None:
    PATH.write_bytes(gzip.compress(json.dumps(dict(sorted(answers.items())), separators=(",", ":")).encode(), mtime=0))
