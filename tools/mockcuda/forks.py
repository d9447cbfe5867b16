"""Runs a function in a fork of this process, so that libraries are imported once and every run gets a fresh GPU."""

import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

PAGE = os.sysconf("SC_PAGE_SIZE")
TICK = os.sysconf("SC_CLK_TCK")


class ForkFailed(Exception):
    """The fork crashed, raised, or passed a limit."""


def in_fork(function: Callable[[], Any], *, seconds: float = 600, resident: int = 6 << 30, quiet: bool = False) -> Any:
    """Returns what the function returns, by way of JSON. The limits are on processor time and resident bytes.

    This process must not have initialised CUDA.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    with tempfile.TemporaryFile("w+") as answer:
        child = os.fork()
        if not child:
            try:
                if quiet:
                    sink = os.open(os.devnull, os.O_WRONLY)
                    os.dup2(sink, 1)
                    os.dup2(sink, 2)
                try:
                    answer.write(json.dumps({"value": function()}))
                except BaseException as error:
                    traceback.print_exc()
                    answer.write(json.dumps({"error": f"{type(error).__name__}: {error}"}))
                answer.flush()
                sys.stdout.flush()
            finally:
                os._exit(0)
        code = _wait(child, seconds, resident)
        answer.seek(0)
        text = answer.read()
    if code or not text:
        raise ForkFailed(f"crashed with {signal.Signals(-code).name}" if code < 0 else f"exited with {code}")
    outcome = json.loads(text)
    if "error" in outcome:
        raise ForkFailed(outcome["error"])
    return outcome["value"]


def _wait(child: int, seconds: float, resident: int) -> int:
    started = time.monotonic()
    try:
        while not (status := os.waitpid(child, os.WNOHANG))[0]:
            fields = Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()
            # A fork that hangs uses no processor time, hence the second, far looser clock.
            if (int(fields[11]) + int(fields[12])) / TICK > seconds or time.monotonic() - started > 20 * seconds:
                raise ForkFailed(f"took more than {seconds:g} s")
            if int(fields[21]) * PAGE > resident:
                raise ForkFailed(f"took more than {resident >> 30} GiB of host memory")
            time.sleep(0.02)
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    return os.waitstatus_to_exitcode(status[1])
