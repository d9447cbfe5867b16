"""Asks CUDA about the local card, in a short-lived process so that no context stays behind."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from oomcheck.errors import InputError
from oomcheck.gpus.gpu import Platform

TIMEOUT_SECONDS = 60
_CHOOSE_CARDS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
# Run through -c, so that this package's folder is not on the script's import path.
LAUNCHER = "import runpy, sys; del sys.path[0]; runpy.run_path(sys.argv[1], run_name='__main__')"


@dataclass(frozen=True)
class LocalDevice:
    """The first visible device. One of `others` and `free` is known."""

    name: str
    total: int
    major: int
    minor: int
    multiprocessors: int
    others: int | None
    """The bytes that other processes hold."""
    free: int | None
    """The bytes free once the asking process had a context."""
    integrated: bool = False
    """Whether the card shares the host's memory."""


def query_device(variables: Mapping[str, str] | None = None) -> LocalDevice:
    """The first local card that a command would see if it set `variables`. Raises InputError if there is none."""
    environment = {**os.environ, **{name: text for name, text in (variables or {}).items() if name in _CHOOSE_CARDS}}
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.split(",")[0].strip() in ("", "-1"):
        raise _no_gpu("no device is visible", visible)
    command = [sys.executable, "-c", LAUNCHER, str(Path(__file__).with_name("probe.py"))]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise _no_gpu(f"CUDA did not answer within {TIMEOUT_SECONDS} seconds", visible) from None
    try:
        answer = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:] or [f"exit {done.returncode}"]
        raise _no_gpu(f"the CUDA query failed: {last_words[0]}", visible) from None
    if "error" in answer:
        raise _no_gpu(answer["error"], visible)
    return LocalDevice(**answer)


def local_platform() -> Platform:
    if platform.system() == "Windows":
        return "windows"
    release = platform.release().lower()
    return "wsl" if "microsoft" in release else "jetson" if "tegra" in release else "linux"


def _no_gpu(why: str, visible: str | None) -> InputError:
    if visible is not None:
        why += f"; CUDA_VISIBLE_DEVICES is {visible!r}"
    return InputError(
        f"`auto` found no GPU ({why})",
        "Name the card that the job will run on, such as `--gpu a100-80gb`. `oomcheck gpus` lists them.",
        key="gpu.name",
    )
