"""The mock GPU. See README.md."""

import os


def is_mock() -> bool:
    """Whether `run` started this process."""
    return "mockcuda" in os.environ.get("LD_PRELOAD", "")
