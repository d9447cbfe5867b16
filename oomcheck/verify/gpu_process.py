"""The process in which `verify` runs a job on a real GPU."""

import json
import traceback
from pathlib import Path
from typing import Any

import torch

from oomcheck.config import wire
from oomcheck.config.references import import_file
from oomcheck.config.settings import Settings
from oomcheck.errors import InputError
from oomcheck.job.loop import Job
from oomcheck.standins import extensions
from oomcheck.standins.annotator import Annotator, SymbolValues, annotated_by


class _Listener(Annotator):
    def __init__(self) -> None:
        self.sentences: dict[str, None] = {}

    def assume(self, sentence: str) -> None:
        self.sentences[sentence] = None

    doubt = assume


class _NeverSkipping(torch.amp.GradScaler):
    """Made-up weights may overflow at every step, and an optimizer that never steps never makes its state."""

    def _maybe_opt_step(self, optimizer: Any, optimizer_state: Any, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)


@torch.no_grad()
def _initialise(job: Job) -> None:
    """Weights that were never loaded hold whatever was in memory, which may not be numbers."""
    for model in job.models.values():
        for parameter in model.parameters():
            local: Any = getattr(parameter, "_local_tensor", parameter)
            if local.is_floating_point() and local.untyped_storage().nbytes():
                local.uniform_(-0.02, 0.02)


def _train(settings: Settings, shape: SymbolValues, steps: int) -> None:
    for file in settings.extensions:
        import_file(file)
    extensions.apply_declarations()
    job = Job(settings)
    extensions.apply_declarations()
    _initialise(job)
    job.scaler = _NeverSkipping(enabled=job.scaler.is_enabled())
    for step in range(1, steps + 1):
        job.step(shape, update=step % settings.training.gradient_accumulation == 0)
    torch.cuda.synchronize()


def measure(settings: Settings, shape: SymbolValues, steps: int) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise InputError("this build of PyTorch cannot use the GPU", "Install one for CUDA to verify a job.")
    if settings.gpu.memory_fraction:
        torch.cuda.set_per_process_memory_fraction(settings.gpu.memory_fraction)
    listener, overflow = _Listener(), None
    if settings.distributed:
        listener.assume("One rank ran, with no communication, so NCCL took no memory.")
    try:
        with annotated_by(listener):
            _train(settings, shape, steps)
    except torch.OutOfMemoryError as error:
        overflow = str(error).partition(" GPU ")[0]
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "overflow": overflow,
        "assumptions": list(listener.sentences),
    }


def main(file: str) -> None:
    """Reads the request from the file, and writes the answer over it."""
    request = json.loads(Path(file).read_text())
    try:
        answer = measure(Settings.model_validate(wire.decode(request["settings"])), request["shape"], request["steps"])
    except InputError as error:
        answer = {"input": vars(error)}
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        answer = {"raised": f"{type(error).__name__}: {first_line}"}
    Path(file).write_text(json.dumps(answer))
