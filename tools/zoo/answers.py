"""`answers.json`: for each job, what the mock GPU measured or why it could not.

`status` is `measured`, `unjudged` (the job may be sound, but the mock GPU cannot tell its memory) or `invalid` (the
library itself cannot build or run it).
"""

import json
from pathlib import Path
from typing import Any

PATH = Path(__file__).with_name("answers.json")


def load(path: Path = PATH) -> dict[str, dict[str, Any]]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(entries: dict[str, dict[str, Any]], path: Path = PATH) -> None:
    """One entry a line, so that a new recording gives a readable diff."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(entries.items()))
    draft = path.with_suffix(".tmp")
    draft.write_text(f"{{\n{lines}\n}}\n")
    draft.replace(path)
