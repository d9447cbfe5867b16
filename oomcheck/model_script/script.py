"""The training script that a config means. A pass rewrites and rehearses it like any other."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from oomcheck.meta.symbolic.sizes import hint
from oomcheck.model_script.loop import ModelJob
from oomcheck.trace.labels import Category
from oomcheck.trace.listed_run import ListedRun
from oomcheck.trace.symbols import Shape
from oomcheck.tracing.annotator import annotator


def train(
    job: ModelJob,
    state: object,
    run: ListedRun,
    epochs: Sequence[DataLoader[Shape]],
    evaluation: DataLoader[Shape] | None,
) -> None:
    """Trains and evaluates for the whole run.

    `state` leads a jump to the variables of the job's own code. A long run goes round its `epochs` again.
    """
    every, accumulation, done = run.evaluate_every, run.accumulation, 0
    for epoch in range(-(-run.steps * len(epochs) // sum(map(len, epochs)))):
        for step, sizes in enumerate(epochs[epoch % len(epochs)], 1):
            job.step(sizes, update=step % accumulation == 0)
            done += 1
            if evaluation and every and done % every == 0:
                _evaluate(job, state, evaluation)
        if evaluation and not every:
            _evaluate(job, state, evaluation)


def _evaluate(job: ModelJob, state: object, loader: DataLoader[Shape]) -> None:
    kept: dict[str, Tensor] = {}
    with job.evaluating():
        for sizes in loader:
            job.evaluate(sizes, functools.partial(_keep, kept))


def _keep(kept: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    """Joins a batch's tensor to those kept under its name.

    Like the Trainer's `nested_concat`, it pads both to the wider in the one tensor that it makes.
    """
    if name in kept:
        widest = [max(hint(old), hint(new)) for old, new in zip(kept[name].shape, tensor.shape, strict=True)][1:]
        tensor = torch.cat(
            [each.as_strided((hint(len(each)), *widest), [0] * each.dim()) for each in (kept[name], tensor)]
        )
    annotator().label(tensor, Category.OTHER, f"{name} kept for metrics")
    kept[name] = tensor
