"""The process in which `verify` runs a user's script on a real GPU, for its first steps."""

import contextlib
import json
import os
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from oomcheck import forks
from oomcheck.command import Command
from oomcheck.command.patches import apply_patch
from oomcheck.config import wire
from oomcheck.config.settings import Settings
from oomcheck.errors import OomcheckError
from oomcheck.guard import Guard
from oomcheck.patching import wrap
from oomcheck.worker.guards import guard_for


def _measure(settings: Settings, command: Command, backward_passes: int, guard: Guard) -> dict[str, Any]:
    """Runs the script under the guard until it has made so many backward passes, and returns what was measured.

    The guard must come before torch, which starts threads.
    """
    guard.enter()
    if settings.patch:
        apply_patch(settings.patch)
    os.environ.update(command.environment)
    import torch

    from oomcheck.meta.backward import in_backward
    from oomcheck.run.execute import Executor
    from oomcheck.tracing.patches import process_group
    from oomcheck.verify.peaks import measured

    left = backward_passes

    def count(run: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal left
        if not in_backward() and (kwargs.get("accumulate_grad") or not args[3]):
            left -= 1
        return run(*args, **kwargs)

    def stop_when_done(call: Any, *args: Any, **kwargs: Any) -> Any:
        if left <= 0 and not in_backward():  # the first call of a module after the last update
            forks.finish_fork(measured(None, guard.assumptions))
        return call(*args, **kwargs)

    process_group.install()
    wrap(torch.autograd, "_engine_run_backward", count)
    wrap(torch.nn.Module, "_call_impl", stop_when_done)
    if settings.gpu.memory_fraction:
        torch.cuda.set_per_process_memory_fraction(settings.gpu.memory_fraction)
    try:
        Executor(rewritten=False).execute(replace(command, python_options=()))
    except torch.OutOfMemoryError as error:
        return measured(error, guard.assumptions)
    except (Exception, SystemExit) as error:
        if left > 0:
            traceback.print_exc()
            return {"raised": forks.describe(error)}
    return measured(None, guard.assumptions)


def main(file: str) -> None:
    """Reads the request from the file, and writes the answer over it."""
    request = json.loads(Path(file).read_text())
    settings = Settings.model_validate(wire.decode(request["settings"]))
    assert settings.folder
    os.chdir(settings.folder)
    command = settings.parsed_command()
    forks.adopt_orphans()
    try:
        with contextlib.closing(Guard(**(guard_for(settings) or {}))) as guard:
            answer = forks.in_fork(lambda: _measure(settings, command, request["backward_passes"], guard))
    except OomcheckError as error:
        answer = {"raised": str(error)}
    finally:
        forks.kill_children(spared=set())
    Path(file).write_text(json.dumps(answer))
