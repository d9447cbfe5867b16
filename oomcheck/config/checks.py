"""Checks that involve more than one key."""

import keyword
import re
from collections.abc import Mapping

from oomcheck.config import arithmetic
from oomcheck.config.data_checks import check_data
from oomcheck.config.limits import MAX_DIMS, MAX_LENGTH, MAX_RANK
from oomcheck.config.settings import (
    DYNAMIC_SAMPLERS,
    LOSSES,
    SAMPLERS,
    DataSettings,
    DimSettings,
    ModelSettings,
    Settings,
    TensorSettings,
)
from oomcheck.errors import InputError
from oomcheck.suggest import suggest

_OUR_LOOP = {"model", "models", "inputs", "targets", "loss", "optimizer", "training", "evaluation", "distributed"}


def check_settings(settings: Settings) -> None:
    """Raises an InputError, with its key, for the first thing that is wrong."""
    _check_bounds(settings)
    if settings.command is not None:
        _check_command(settings)
        return
    if "model" not in settings.model_fields_set:
        remedy = "Add `command: python train.py`, `model: {factory: file.py:Name}` or `model: {huggingface: ID}`."
        raise InputError("this key is required", remedy, key="model")
    _check_model(settings.model, "model")
    for name, model in settings.models.items():
        _check_model(model, f"models.{name}")
    _check_dims(settings.dims, "dims")
    check_data(settings.dims, settings.data, "")
    _check_step(settings)
    _check_tensors(settings, settings.dims, settings.batch_size, settings.data)
    _check_evaluation(settings)
    _check_mesh(settings)


def _check_mesh(settings: Settings) -> None:
    """Refuses `replicas` and `tensor_parallel` that do not divide the cards, or that the other keys rule out."""
    spec, key = settings.distributed, "distributed.tensor_parallel"
    if spec is None:
        return
    if spec.data_shards % spec.replicas:
        problem = f"it does not divide the {spec.data_shards} cards that get batches of their own"
        raise InputError(problem, "Give the number of machines.", key="distributed.replicas")
    if spec.tensor_parallel == 1:
        if spec.sequence_parallel:
            raise InputError("it needs ranks that share layers", f"Set `{key}`.", key="distributed.sequence_parallel")
        return
    if spec.strategy != "fsdp":
        raise InputError(f"{spec.strategy} does not split layers", "Set `strategy: fsdp`.", key=key)
    if spec.world_size % spec.tensor_parallel:
        raise InputError(
            f"it does not divide the {spec.world_size} cards", "`world_size` counts all the cards.", key=key
        )


def _check_command(settings: Settings) -> None:
    for key in sorted(settings.model_fields_set & _OUR_LOOP):
        remedy = "Remove it. What a command does is set by its own arguments."
        raise InputError("this key describes oomcheck's own loop, and `command` runs yours", remedy, key=key)
    _check_dims(settings.dims, "dims")
    check_data(settings.dims, settings.data, "")


def _check_model(model: ModelSettings, key: str) -> None:
    if model.factory is None and model.huggingface is None:
        raise InputError("no model is named", "Set `factory: file.py:Name`, or `huggingface: ID`.", key=key)
    if model.factory is not None and model.huggingface is not None:
        remedy = "Keep one. To drop one that a base sets, give it the value null."
        raise InputError("both `factory` and `huggingface` are set", remedy, key=key)


def _check_dims(dims: Mapping[str, int | DimSettings], section: str) -> None:
    if len(dims) > MAX_DIMS:
        raise InputError(f"a job may have {MAX_DIMS} dims at most", "Write fixed sizes in the shapes.", key=section)
    for name, dim in dims.items():
        key = f"{section}.{name}"
        if name == "batch":
            raise InputError("`batch` is not a dim to define", "Remove it, and set `batch_size`.", key=key)
        if not name.isidentifier() or keyword.iskeyword(name) or name == "kept":
            remedy = "Use letters, digits and underscores, and neither a Python keyword nor `kept`."
            raise InputError(f"{name!r} cannot be the name of a dim", remedy, key=key)
        if isinstance(dim, int) and not 1 <= dim <= MAX_LENGTH:
            raise InputError(f"{dim} is out of range", f"A dim is between 1 and {MAX_LENGTH:,}.", key=key)


def _check_step(settings: Settings) -> None:
    """Refuses a config whose models, inputs and loss do not make up a training step."""
    custom_step = settings.training.step_function is not None
    if settings.models and not custom_step:
        remedy = "Set `training.step_function: file.py:function`, which gets the models and the batch."
        raise InputError("nothing says how these models are used", remedy, key="models")
    if "model" in settings.models:
        raise InputError("`model` is the name of the main model", "Choose another name.", key="models.model")
    if settings.inputs is None and not (settings.model.huggingface and settings.model.task):
        remedy = "Add `inputs: {x: {shape: [batch, 3, 224, 224]}}` with the names that forward takes"
        remedy += ", or set `model.task`." if settings.model.huggingface else "."
        raise InputError("the model's inputs are not described", remedy, key="inputs")
    if settings.loss not in LOSSES and ":" not in settings.loss:
        remedy = f"{suggest(settings.loss, LOSSES, 'built-in losses')} Your own is named as file.py:function."
        raise InputError(f"there is no loss {settings.loss!r}", remedy, key="loss")
    if settings.loss in LOSSES and settings.loss != "model" and "labels" not in settings.targets and not custom_step:
        remedy = "Add `targets: {labels: {shape: [batch], dtype: int64}}`, with the shape and dtype of your labels."
        raise InputError(f"{settings.loss} needs `targets.labels`", remedy, key="loss")


def _check_tensors(
    settings: Settings, dims: Mapping[str, int | DimSettings], batch_size: int, data: DataSettings | None
) -> None:
    fixed = {name: dim for name, dim in dims.items() if isinstance(dim, int)}
    if data is None or data.sampler in set(SAMPLERS) - set(DYNAMIC_SAMPLERS):
        fixed["batch"] = batch_size
    for section, tensors in (("inputs", settings.inputs), ("targets", settings.targets)):
        for name, tensor in tensors.items() if isinstance(tensors, dict) else ():
            _check_tensor(tensor, list(dims), fixed, f"{section}.{name}")


def _check_tensor(tensor: TensorSettings, dims: list[str], fixed: Mapping[str, int], key: str) -> None:
    given = [name for name in ("shape", "mask_of", "lengths_of") if getattr(tensor, name) is not None]
    if len(given) != 1:
        problem = f"both {given[0]} and {given[1]} are set" if given else "the tensor has no shape"
        raise InputError(problem, "Set exactly one of `shape`, `mask_of` and `lengths_of`.", key=key)
    if tensor.max is not None and (tensor.shape is None or "int" not in (tensor.dtype or "")):
        raise InputError("`max` is for a tensor of integers", "Give it a `shape` and `dtype: int64`.", key=f"{key}.max")
    if tensor.shape is None:
        _check_defined(getattr(tensor, given[0]), dims, f"{key}.{given[0]}")
        return
    if len(tensor.shape) > MAX_RANK:
        raise InputError(f"a shape may have {MAX_RANK} sizes at most", "Shorten it.", key=f"{key}.shape")
    for index, size in enumerate(tensor.shape):
        try:
            for name in sorted(arithmetic.names(size)):
                _check_defined(name, ["batch", *dims], key)
            arithmetic.check_size(size, fixed)
        except InputError as error:
            raise InputError(error.problem, error.remedy, key=f"{key}.shape.{index}") from None


def _check_bounds(settings: Settings) -> None:
    for line, bound in settings.bounds.items():
        if not re.fullmatch(r".+\.(py|ipynb cell \d+):\d+", line):
            raise InputError(f"{line!r} names no line", 'Write it as a doubt does: "model.py:12".', key="bounds")
        if settings.command is not None and not isinstance(bound, int):
            raise InputError("a script's sizes have no names", "Give the bound as a number.", key="bounds")
        try:
            for name in sorted(arithmetic.names(bound)):
                _check_defined(name, ["batch", *settings.dims], "bounds")
            arithmetic.check_size(bound, {})
        except InputError as error:
            raise InputError(error.problem, error.remedy, key="bounds") from None


def _check_defined(name: str, known: list[str], key: str) -> None:
    if name not in known:
        remedy = f"{suggest(name, known, 'dims')} To define it, add `{name}: LENGTH` under `dims`."
        raise InputError(f"the dim `{name}` is not defined", remedy, key=key)


def _check_evaluation(settings: Settings) -> None:
    evaluation = settings.evaluation
    if evaluation is None:
        return
    _check_dims(evaluation.dims, "evaluation.dims")
    for name in evaluation.dims if settings.dims or settings.inputs is not None else ():
        _check_defined(name, list(settings.dims), f"evaluation.dims.{name}")
    if evaluation.data is not None:
        check_data({**settings.dims, **evaluation.dims}, evaluation.data, "evaluation.")
    else:
        check_data(evaluation.dims, settings.data, "evaluation.")
    batch_size = evaluation.batch_size or settings.batch_size
    try:
        _check_tensors(settings, {**settings.dims, **evaluation.dims}, batch_size, evaluation.data)
    except InputError as error:
        raise InputError(f"{error.problem} in evaluation", error.remedy, key=error.key) from None
