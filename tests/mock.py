"""Runs commands on the mock GPU. Mark a test with `needs_mock`, and it is skipped where the mock cannot run."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LAUNCHER = ROOT / "tools" / "mockcuda" / "run"
AVAILABLE = (Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13").is_dir() and all(
    map(shutil.which, ("gcc", "g++"))
)

needs_mock = pytest.mark.skipif(not AVAILABLE, reason="the mock GPU needs a CUDA 13 build of PyTorch, gcc and g++")


def run_on_mock(
    *arguments: str | Path, env: dict[str, str] | None = None, timeout: float = 300, **card: int | str
) -> subprocess.CompletedProcess[str]:
    """Runs this Python with the arguments. A keyword such as `mib=8000` sets `MOCKCUDA_MIB`."""
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    settings = {f"MOCKCUDA_{name.upper()}": str(value) for name, value in card.items()}
    return subprocess.run(
        [LAUNCHER, sys.executable, *arguments],
        env={**inherited, **settings, **(env or {})},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
