"""Hugging Face models, built from their configs alone."""

import contextlib
import copy
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch import nn

from oomcheck.config.settings import ModelSettings
from oomcheck.config.suggest import suggest
from oomcheck.errors import InputError, TraceError
from oomcheck.standins import bitsandbytes
from oomcheck.standins.annotator import annotator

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
_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only", "trust_remote_code")
_remote_code_allowed = [False]


def require(library: str, key: str) -> Any:
    try:
        return import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise InputError(
            f"this needs {library}, which is not installed", f"Run `pip install {library}`.", key=key
        ) from None


@contextlib.contextmanager
def remote_code(allowed: bool) -> Iterator[None]:
    _remote_code_allowed.append(allowed)
    try:
        yield
    finally:
        _remote_code_allowed.pop()


def guard_remote_code(module: Any) -> None:
    """A factory's own `trust_remote_code=True` is not enough: the config must ask for it too."""
    fetch = module.get_cached_module_file

    def guarded(name: Any, *args: Any, **kwargs: Any) -> Any:
        if not _remote_code_allowed[-1]:
            remedy = "If you trust that code, set `trust_remote_code: true` beside it."
            raise InputError(f"{name} needs code of its own to run", remedy, key="model")
        return fetch(name, *args, **kwargs)

    module.get_cached_module_file = guarded


def _uninitialised() -> Any:
    try:
        return import_module("transformers.initialization").no_init_weights()
    except ModuleNotFoundError:
        return import_module("transformers.modeling_utils").no_init_weights()


def _override(config: Any, changes: dict[str, Any]) -> None:
    """A mapping given for a part's config changes that part, key by key."""
    for name, value in changes.items():
        part = getattr(config, name, None)
        if isinstance(value, dict) and hasattr(part, "to_dict"):
            _override(part, value)
        else:
            setattr(config, name, value)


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
    _override(config, {"use_cache": False, **spec.args})
    if getattr(config, "quantization_config", None) and not spec.quantization:
        reason = f"{spec.huggingface} is stored quantised, and its kernels cannot be traced."
        raise TraceError(reason, f"Name the unquantised model, and set `{key}.quantization`.")
    options = {"trust_remote_code": True} if spec.trust_remote_code else {}
    auto = getattr(import_module("transformers"), TASKS[task])
    try:
        with _uninitialised():
            model = auto.from_config(config, dtype=dtype, attn_implementation=spec.attention, **options)
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        raise InputError(
            f"a {config.model_type} model has no {task} head", "Choose another task.", key=f"{key}.task"
        ) from None
    model.tie_weights()
    return model


def _quantize_as_asked(model: Any, asked: dict[str, Any]) -> None:
    """`asked` holds the fields of a `BitsAndBytesConfig`."""
    if not (asked.get("load_in_4bit") or asked.get("load_in_8bit")):
        reason = (
            f"The factory loads a model quantised with {asked.get('quant_method')}, whose kernels cannot be traced."
        )
        raise TraceError(reason, "Load the unquantised model, and set `model.quantization`.")
    kind = "nf4" if asked.get("load_in_4bit") else "int8"
    dtype = _as_dtype(asked.get("bnb_4bit_compute_dtype") or torch.float32)
    double = bool(asked.get("bnb_4bit_use_double_quant"))
    bitsandbytes.quantize(bitsandbytes.eligible_layers(model), kind, dtype, double=double)
    model.config._is_quantized = True
    setattr(model, "is_loaded_in_4bit" if kind == "nf4" else "is_loaded_in_8bit", True)


def _as_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def from_pretrained(cls: Any, name: Any, *args: Any, config: Any = None, **options: Any) -> nn.Module:
    """Takes the place of `PreTrainedModel.from_pretrained`."""
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    if hasattr(config, "to_dict"):
        config = copy.deepcopy(config)
    else:
        config = cls.config_class.from_pretrained(config or name, **hub)
    default = "auto" if int(import_module("transformers").__version__.split(".")[0]) >= 5 else torch.float32
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or default
    dtype = (getattr(config, "dtype", None) or torch.float32) if dtype == "auto" else dtype
    asked = options.pop("quantization_config", None) or getattr(config, "quantization_config", None) or {}
    asked = asked.to_dict() if hasattr(asked, "to_dict") else dict(asked)
    asked |= {key: value for key, value in options.items() if key.startswith(("load_in_", "bnb_4bit_")) and value}
    attention = options.pop("attn_implementation", None)
    _override(config, {key: value for key, value in options.items() if hasattr(config, key)})
    chosen = {"attn_implementation": attention} if attention else {}
    with _uninitialised():
        model = cls._from_config(config, dtype=_as_dtype(dtype), **chosen)
    model.tie_weights()
    if asked:
        _quantize_as_asked(model, asked)
    if options.get("device_map") not in (None, "cpu", "meta") and not next(model.parameters()).is_meta:
        annotator().assume("The factory's `device_map` is taken to put the whole model on this one card.")
        nn.Module.cuda(model)
    return model.eval()


def set_attention(model: nn.Module, attention: str, key: str) -> None:
    """For a model from a factory."""
    parts: list[Any] = [module for module in model.modules() if hasattr(type(module), "set_attn_implementation")]
    if not parts:
        raise InputError(
            "the factory built no Hugging Face model", "Choose the kernel in its code.", key=f"{key}.attention"
        )
    for part in parts:
        part.set_attn_implementation(attention)
