"""Finds the length files that are other people's, and so are not in the repository. See README.md."""

import os
from pathlib import Path
from typing import Any

VARIABLE = "OOMCHECK_LENGTHS"
PREFIX = "../../lengths/"


def folder() -> Path:
    return Path(os.environ.get(VARIABLE) or Path(__file__).with_name("lengths")).resolve()


def use(chosen: Path | None) -> None:
    """Makes this process and its children read the files from `chosen`."""
    if chosen is not None:
        if not chosen.is_dir():
            raise SystemExit(f"{chosen} is not a folder")
        os.environ[VARIABLE] = str(chosen.resolve())


def borrowed_file(config: dict[str, Any]) -> Path | None:
    """Where the case's `data.file` should be, if it is one of these."""
    name = (config.get("data") or {}).get("file", "")
    return folder() / name.removeprefix(PREFIX) if name.startswith(PREFIX) else None
