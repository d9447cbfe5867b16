"""Runs a job for real on the local GPU, at its worst batch, and sets the prediction beside the measurement."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from oomcheck.allocator.environment import VARIABLES
from oomcheck.analysis.case import Case
from oomcheck.config import Config, load_config, wire
from oomcheck.config.settings import DataSettings, Settings
from oomcheck.data import Samples
from oomcheck.errors import InputError, TraceError
from oomcheck.gpus.query import query_device
from oomcheck.processes import python_command
from oomcheck.result import Card, Verdict
from oomcheck.trace.evaluate import shape_at
from oomcheck.trace.lengths import spread_lengths
from oomcheck.trace.symbols import Shape
from oomcheck.worker.cache import TraceCache
from oomcheck.worker.client import Tracer
from oomcheck.workloads.command.first_steps import FirstSteps
from oomcheck.workloads.model.batches import UPDATES_WITHOUT_DATA, world_size
from oomcheck.workloads.model.workload import ModelWorkload
from oomcheck.workloads.study import Progress, Study

_EVALUATED = 2
"""Batches. The second is the first that is joined to kept outputs."""


@dataclass(frozen=True)
class Peaks:
    allocated_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class Verification:
    """Both sides describe the same short run: `steps` steps at a config's worst batch, or a script's first ones."""

    gpu: Card
    capacity_bytes: int
    batch_size: int
    dims: dict[str, int]
    steps: int
    verdict: Verdict
    """The prediction for that run."""
    predicted: Peaks
    """After `oom`, on a card without limit."""
    measured: Peaks
    """After an overflow, until the allocation that failed."""
    overflow: str | None
    """PyTorch's message, if the real run ran out of memory."""
    assumptions: list[str]
    """What the real run, too, left out or counted by a rule."""

    @property
    def overflowed(self) -> bool:
        return self.overflow is not None

    @property
    def agrees(self) -> bool:
        """Whether the verdict held. `tight` and `unknown` allow for either outcome."""
        return self.verdict in ("tight", "unknown") or self.overflowed == (self.verdict == "oom")

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "overflowed": self.overflowed, "agrees": self.agrees}


def verify(
    config: str | Path | Mapping[str, Any] | Config,
    overrides: Mapping[str, Any] | None = None,
    *,
    cache: bool = True,
    progress: Progress | None = None,
) -> Verification:
    """Runs a job briefly on the local GPU, and returns the prediction beside the measurement.

    The card is the local one, whichever the config names. The job runs in another process: a `model` with random
    weights, and a `command` as it is, under the guard.

    Raises `InputError` if there is no GPU or the config is wrong, and `TraceError` if the job cannot be traced, or
    stops for a reason other than memory.
    """
    changes = {**(overrides or {}), "gpu.name": "auto", "gpu.memory": None, "gpu.overhead": None}
    loaded = config.with_overrides(changes) if isinstance(config, Config) else load_config(config, changes)
    _require_gpu()
    try:
        with Tracer(TraceCache() if cache else None) as tracer:
            study = Study(tracer, progress)
            short = (_model_run if loaded.settings.command is None else _script_run)(study, loaded.settings)
            case = short.case
            verdict, predicted = case.verdict, Peaks(case.reported.allocated, case.reported.reserved)
        study.begin("Running on the GPU")
        real = _measure(case.workload.settings, short)
    except InputError as error:
        raise loaded.locate(error) from None
    gpu = case.gpu
    return Verification(
        gpu=Card(gpu.key, gpu.name, gpu.capability, gpu.other_processes_bytes),
        capacity_bytes=gpu.capacity_bytes,
        batch_size=short.batch_size,
        dims=short.dims,
        steps=case.run.steps,
        verdict=verdict,
        predicted=predicted,
        measured=Peaks(real["allocated"], real["reserved"]),
        overflow=real["overflow"],
        assumptions=real["assumptions"] + short.assumptions,
    )


class _RealRun(NamedTuple):
    """A short run: its prediction, and what the process that runs it is told."""

    case: Case[Any]
    batch_size: int
    dims: dict[str, int]
    process: str
    request: dict[str, Any]
    assumptions: list[str]
    remedy: str
    """For when it stops for a reason other than memory."""


def _model_run(study: Study, settings: Settings) -> _RealRun:
    """The short run of a `model` config: a few updates at its worst batch."""
    study.begin("Finding the worst batch")
    whole = ModelWorkload(study, settings)
    shape = shape_at(whole.start.table.shapes, whole.start.heaviest_row)
    short = _repeating(whole, shape)
    case, table = Case(short, study.tick), short.start.table
    evaluated = table.evaluation and shape_at(table.shapes, table.evaluation.rows[0])
    return _RealRun(
        case,
        shape["batch"],
        {name: shape[name] for name in settings.dims},
        "oomcheck.verify.gpu_process",
        {"shape": dict(shape), "steps": case.run.steps, "evaluation_shape": evaluated},
        [f"The evaluation ran once, on {_EVALUATED} batches of its longest samples."] if evaluated else [],
        "Check that the job runs on inputs that are all ones.",
    )


def _script_run(study: Study, settings: Settings) -> _RealRun:
    """The short run of a script: its first steps, on its own batches."""
    study.begin("Tracing the script")
    start = FirstSteps(study, settings)
    if line := start.loop.command:
        problem = "verify measures only its own process, and this command trains in a child"
        raise InputError(problem, f"Give that child's command: {line}", key="command")
    if not settings.command_takes_batch_size and start.batch_size != start.traced_batch_size:
        remedy = "Put {batch_size} in the command, where the script takes its batch size."
        raise InputError("verify runs the script as it is, and cannot change its batch size", remedy, key="batch_size")
    return _RealRun(
        Case(start, study.tick),
        start.batch_size,
        {},
        "oomcheck.verify.script_process",
        {"backward_passes": start.backward_passes},
        ["The script ran its first steps on its own batches. If it shuffles with no seed, the two sides saw others."],
        "Check that the command runs as it is given.",
    )


def _require_gpu() -> None:
    try:
        query_device()
    except InputError as error:
        why = error.problem.partition("no GPU")[2]
        remedy = "Run it on a machine with a CUDA GPU. `oomcheck run CONFIG --gpu NAME` needs none."
        raise InputError(f"verify runs the job for real, and found no GPU{why}", remedy) from None


def _repeating(whole: ModelWorkload, shape: Shape) -> ModelWorkload:
    """The same job for a few updates, with every batch of this shape."""
    settings, samples = whole.settings, whole.datasets.training
    steps = UPDATES_WITHOUT_DATA * settings.training.gradient_accumulation
    training = settings.training.model_copy(update={"max_steps": steps})
    size = settings.evaluation and (settings.evaluation.batch_size or settings.batch_size)
    once = {"data": None, "every": None, "steps": _EVALUATED, "batch_size": size}
    evaluation = settings.evaluation and settings.evaluation.model_copy(update=once)
    settings = settings.model_copy(
        update={"batch_size": shape["batch"], "training": training, "evaluation": evaluation}
    )
    if samples is None:
        return ModelWorkload(whole.study, settings, whole.datasets)
    ranks = world_size(settings)
    lengths = {dim: np.tile(np.repeat(spread_lengths(shape, dim), ranks), steps) for dim in samples.lengths}
    count = shape["batch"] * ranks * steps
    multiples = {dim: shape[dim] for dim in lengths}
    repeated = Samples(samples.dims, samples.fixed, lengths, multiples, np.ones(count), np.arange(count))
    in_order = settings.model_copy(update={"data": DataSettings(count=count, sampler="sequential")})
    return ModelWorkload(whole.study, in_order, whole.datasets._replace(training=repeated))


def _measure(settings: Settings, run: _RealRun) -> dict[str, Any]:
    """Does the real run in another process, and returns its peaks, overflow and assumptions."""
    environment = dict(os.environ)
    if "allocator" in settings.gpu.model_fields_set:
        environment = {name: value for name, value in environment.items() if name not in VARIABLES}
        environment[VARIABLES[0]] = settings.gpu.allocator
    request = {"settings": wire.encode(settings.model_dump(exclude_unset=True)), **run.request}
    with tempfile.TemporaryDirectory(prefix="oomcheck-") as folder:
        file = Path(folder, "run.json")
        file.write_text(json.dumps(request))
        command = python_command(run.process, str(file))
        status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2, env=environment).returncode
        answer = json.loads(file.read_text())
    if "input" in answer:
        raise InputError(**answer["input"])
    if "allocated" not in answer:
        cause = answer.get("raised") or (f"exit code {status}" if status >= 0 else f"signal {-status}")
        raise TraceError(f"The real run stopped with {cause}.", run.remedy)
    return cast(dict[str, Any], answer)
