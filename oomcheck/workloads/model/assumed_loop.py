"""The loop that a `model` config means, in words. Defaults are spelled out, since a wrong one goes unnoticed."""

from oomcheck.config.settings import Settings, TensorSettings

_SHORT_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}
_NEVER_PADDED = ("image-classification", "semantic-segmentation", "ctc", "speech-seq2seq", "audio-classification")
"""The tasks whose usual inputs have no mask."""


def assumed_loop(settings: Settings, weights: str) -> list[str]:
    """Two lines that describe the loop.

    `weights` is the dtype that the trace found, since a factory may choose its own.
    """
    return [f"{_precision(settings, weights)}; {_updates(settings)}", f"{_padding(settings)}; {_evaluation(settings)}"]


def _precision(settings: Settings, traced: str) -> str:
    model, precision = settings.model, settings.training.precision
    half, mixed = precision[:4], precision.endswith("-mixed")
    if mixed and settings.distributed and settings.distributed.strategy.startswith("zero"):
        return f"{half} weights with fp32 masters"
    configured = model.dtype or ("fp32" if mixed else precision)
    dtype = traced if model.factory and not settings.distributed and traced in _SHORT_NAMES else configured
    weights = f"{model.quantization or _SHORT_NAMES.get(dtype, dtype)} weights"
    if model.lora is not None:
        weights += " with LoRA"
    if mixed:
        return f"{weights}, autocast to {half}"
    if precision == "fp32":
        return f"{weights}, no autocast"
    return f"{weights}, no autocast (the Trainer's {half}=True is {half}-mixed)"


def _updates(settings: Settings) -> str:
    optimizer, training = settings.optimizer, settings.training
    text = (optimizer.factory or optimizer.name).rpartition(":")[2]
    text = f"the optimizer of {text}()" if optimizer.factory else text
    if training.gradient_accumulation > 1:
        text += f" after every {training.gradient_accumulation:,} batches"
    if training.gradient_checkpointing:
        text += "; gradient checkpointing"
    if training.compile is not False:
        text += "; compiled"
    return text + (f"; {settings.distributed.strategy}" if settings.distributed else "")


def _padding(settings: Settings) -> str:
    if varying := [name for name, dim in settings.dims.items() if not isinstance(dim, int)]:
        return f"each batch padded to its longest {' and '.join(varying)}"
    inputs = settings.inputs if isinstance(settings.inputs, dict) else dict[str, TensorSettings]()
    sizes = ", ".join(f"{name} {length:,}" for name, length in settings.dims.items())
    if any(spec.mask_of and spec.padded for spec in inputs.values()):
        return f"every batch padded to {sizes}, with a mask"
    if settings.inputs is None and settings.model.task not in _NEVER_PADDED and settings.training.padded is not False:
        return "padded, with a mask" if settings.training.padded else "padded or not, whichever needs more"
    if isinstance(settings.inputs, str):
        return f"inputs and any padding from {settings.inputs.rpartition(':')[2]}()"
    return f"no padding ({sizes} in every sample)" if sizes else "no padding"


def _evaluation(settings: Settings) -> str:
    if (evaluation := settings.evaluation) is None:
        return "no evaluation"
    when = f"every {evaluation.every:,} steps" if evaluation.every else "after each epoch"
    text = (
        f"{'evaluates' if evaluation.generate is None else 'generates'} {when} at batch "
        f"{evaluation.batch_size or settings.batch_size:,}"
    )
    if not evaluation.no_grad:
        text += ", with gradients"
    if evaluation.keep_outputs:
        text += ", keeping the outputs"
    return text
