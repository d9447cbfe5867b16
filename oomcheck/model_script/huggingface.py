"""Hugging Face models, built from their configs alone."""

from importlib import import_module
from typing import Any

import torch
from torch import nn

from oomcheck.config.settings import ModelSettings
from oomcheck.errors import InputError, TraceError
from oomcheck.integrations.transformers.loading import dtype_key, override_config, uninitialised
from oomcheck.releases import release_of
from oomcheck.suggest import suggest

TASKS = {
    "base": "AutoModel",
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "sequence-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "multiple-choice": "AutoModelForMultipleChoice",
    "image-classification": "AutoModelForImageClassification",
    "semantic-segmentation": "AutoModelForSemanticSegmentation",
    "object-detection": "AutoModelForObjectDetection",
    "image-text-to-text": "AutoModelForImageTextToText",
    "audio-classification": "AutoModelForAudioClassification",
    "ctc": "AutoModelForCTC",
    "speech-seq2seq": "AutoModelForSpeechSeq2Seq",
}


def require(library: str, key: str) -> Any:
    """Imports a library that the config's `key` needs, or raises an InputError that says how to install it."""
    try:
        return import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise InputError(
            f"this needs {library}, which is not installed", f"Run `pip install {library}`.", key=key
        ) from None


def _read_config(spec: ModelSettings, key: str) -> Any:
    transformers = require("transformers", f"{key}.huggingface")
    try:
        return transformers.AutoConfig.from_pretrained(spec.huggingface, trust_remote_code=spec.trust_remote_code)
    except (OSError, ValueError) as error:
        remedy = "Check the id, log in if the model is gated, or name a folder that holds its config.json."
        if "trust_remote_code" in str(error):
            remedy = f"If you trust the model's own code, set `{key}.trust_remote_code: true`."
        problem = f"the config of {spec.huggingface} cannot be read: {str(error).strip().splitlines()[0]}"
        raise InputError(problem, remedy, key=f"{key}.huggingface") from None


def build(spec: ModelSettings, dtype: torch.dtype, key: str) -> nn.Module:
    task = spec.task or "base"
    if task not in TASKS:
        raise InputError(f"there is no task {task!r}", suggest(task, TASKS, "tasks"), key=f"{key}.task")
    config = _read_config(spec, key)
    override_config(config, {"use_cache": False, **spec.args})
    if getattr(config, "quantization_config", None) and not spec.quantization:
        reason = f"{spec.huggingface} is stored quantised, and its kernels cannot be traced."
        raise TraceError(reason, f"Name the unquantised model, and set `{key}.quantization`.")
    options = {dtype_key(): dtype, **({"trust_remote_code": True} if spec.trust_remote_code else {})}
    auto = getattr(import_module("transformers"), TASKS[task])
    try:
        with uninitialised():
            model = auto.from_config(config, attn_implementation=spec.attention, **options)
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        raise InputError(
            f"a {config.model_type} model has no {task} head", "Choose another task.", key=f"{key}.task"
        ) from None
    model.tie_weights()
    return model


def set_attention(model: nn.Module, attention: str, key: str) -> None:
    """Sets the attention kernel of each Hugging Face model inside what a factory has built."""
    if () < release_of("transformers") < (4, 54):
        problem = "transformers before 4.54 cannot change the attention of a model that is built"
        raise InputError(problem, "Pass `attn_implementation` in the factory.", key=f"{key}.attention")
    parts: list[Any] = [module for module in model.modules() if hasattr(type(module), "set_attn_implementation")]
    if not parts:
        raise InputError(
            "the factory built no Hugging Face model", "Choose the kernel in its code.", key=f"{key}.attention"
        )
    for part in parts:
        part.set_attn_implementation(attention)
