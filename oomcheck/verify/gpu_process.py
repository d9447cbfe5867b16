"""The process in which `verify` runs a job on a real GPU."""

import json
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from oomcheck import forks
from oomcheck.config import wire
from oomcheck.config.references import import_file
from oomcheck.config.settings import Settings
from oomcheck.errors import InputError
from oomcheck.guesses import Guess
from oomcheck.integrations import extensions, weightless
from oomcheck.integrations.flash_attn import package as flash_attn
from oomcheck.model_script import libraries
from oomcheck.model_script.loop import ModelJob
from oomcheck.tracing.annotator import Annotator, SymbolValues, annotated_by
from oomcheck.verify.peaks import measured


class _Listener(Annotator):
    def __init__(self) -> None:
        self.sentences: dict[str, None] = {}

    def guess(self, guess: Guess) -> None:
        self.sentences[str(guess)] = None


class _NeverSkipping(torch.amp.GradScaler):
    """A scaler that always steps the optimizer.

    Made-up weights may overflow at every step, and an optimizer that never steps never makes its state.
    """

    def _maybe_opt_step(self, optimizer: Any, optimizer_state: Any, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)


@torch.no_grad()
def _initialise(job: ModelJob) -> None:
    """Fills the weights with small random numbers. Never loaded, they hold whatever was in memory, which may be NaN."""
    for model in job.models.values():
        for parameter in model.parameters():
            local: Any = getattr(parameter, "_local_tensor", parameter)
            if local.is_floating_point() and local.untyped_storage().nbytes():
                local.uniform_(-0.02, 0.02)


def _build(settings: Settings) -> ModelJob:
    """Builds the job with random weights, so none are loaded. A stand-in serves only for what is not installed."""
    weightless.install()
    if find_spec("flash_attn") is None:
        flash_attn.install()
    for file in settings.extensions:
        import_file(file)
    extensions.apply_declarations(only_missing=True)
    job = ModelJob(settings, libraries.for_keys(settings))
    _initialise(job)
    job.scaler = _NeverSkipping(enabled=job.scaler.is_enabled())
    return job


def _evaluate(job: ModelJob, shape: SymbolValues, batches: int) -> None:
    kept: dict[str, torch.Tensor] = {}

    def keep(name: str, tensor: torch.Tensor) -> None:
        kept[name] = torch.cat([kept[name], tensor]) if name in kept else tensor

    with job.evaluating():
        for _ in range(batches):
            job.evaluate(shape, keep)


def measure(settings: Settings, request: dict[str, Any]) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise InputError("this build of PyTorch cannot use the GPU", "Install one for CUDA to verify a job.")
    if settings.gpu.memory_fraction:
        torch.cuda.set_per_process_memory_fraction(settings.gpu.memory_fraction)
    listener = _Listener()
    try:
        with annotated_by(listener):
            job = _build(settings)
            for step in range(1, request["steps"] + 1):
                job.step(request["shape"], update=step % settings.training.gradient_accumulation == 0)
            if settings.evaluation:
                _evaluate(job, request["evaluation_shape"], settings.evaluation.steps)
            torch.cuda.synchronize()
    except torch.OutOfMemoryError as error:
        return measured(error, listener.sentences)
    return measured(None, listener.sentences)


def main(file: str) -> None:
    """Reads the request from the file, and writes the answer over it."""
    request = json.loads(Path(file).read_text())
    try:
        answer = measure(Settings.model_validate(wire.decode(request["settings"])), request)
    except InputError as error:
        answer = {"input": vars(error)}
    except Exception as error:
        traceback.print_exc()
        answer = {"raised": forks.describe(error).rstrip(".")}
    Path(file).write_text(json.dumps(answer))
