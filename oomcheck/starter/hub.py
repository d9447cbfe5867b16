"""Sketches a Hugging Face model from its config."""

from typing import Any

from oomcheck.errors import InputError
from oomcheck.model_script.huggingface import TASKS, require
from oomcheck.starter.sketch import Sketch
from oomcheck.suggest import suggest

_PREFERRED = (
    "speech-seq2seq", "seq2seq-lm", "masked-lm", "causal-lm", "ctc", "image-classification", "semantic-segmentation",
    "sequence-classification", "token-classification", "question-answering", "audio-classification",
)  # fmt: skip
"""The tasks whose inputs oomcheck knows, in the order in which a model that has several heads is given one."""
_TOKENS, _LABELS, _SAMPLES, _FRAMES = 512, 128, 160_000, 1000


def sketch_hub_model(source: str, args: dict[str, Any], task: str | None) -> Sketch:
    if task is not None and task not in TASKS:
        raise InputError(f"there is no task {task!r}", suggest(task, TASKS, "tasks"))
    transformers = require("transformers", "model.huggingface")
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        remedy = "Check the id, log in if the model is gated, or name a folder with config.json or file.py:Class."
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"the config of {source} cannot be read: {first_line}", remedy) from None
    task = task or _task(transformers, config)
    return Sketch(args=args, task=task, dims=_dims(config, task))


def _task(transformers: Any, config: Any) -> str:
    """The task of the head which the model was saved with, or failing that the model's most usual task."""
    mappings = {task: getattr(transformers, TASKS[task])._model_mapping for task in _PREFERRED}
    heads = {task: mapping[type(config)] for task, mapping in mappings.items() if type(config) in mapping}
    if not heads:
        remedy = "Name one with --task, then describe `inputs` in the config."
        raise InputError(f"no usual task suits a {config.model_type} model", remedy)
    saved = [task for task, head in heads.items() if getattr(head, "__name__", "") in (config.architectures or ())]
    return next(iter(saved or heads))


def _dims(config: Any, task: str) -> dict[str, int]:
    """The task's dims at likely lengths, in the order in which its inputs use them."""
    if task in ("image-classification", "semantic-segmentation"):
        size = getattr(config, "image_size", None) or 224
        return {"size": size if isinstance(size, int) else size[0]}
    if task in ("ctc", "speech-seq2seq", "audio-classification"):
        encoder = getattr(config, "encoder", config)
        labels = {} if task == "audio-classification" else {"tokens": _LABELS}
        if hasattr(encoder, "num_mel_bins") and hasattr(encoder, "max_source_positions"):
            return labels
        features = hasattr(encoder, "feature_projection_input_dim") or hasattr(encoder, "input_feat_per_channel")
        return {"frames": _FRAMES, **labels} if features else {"samples": _SAMPLES, **labels}
    tokens = min(getattr(config.get_text_config(), "max_position_embeddings", None) or _TOKENS, _TOKENS)
    return {"tokens": tokens, "label_tokens": min(tokens, _LABELS)} if task == "seq2seq-lm" else {"tokens": tokens}
