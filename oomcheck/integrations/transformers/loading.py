"""`from_pretrained` without weights, and the check that only trusted code from the hub runs."""

import contextlib
import copy
import inspect
import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from oomcheck.errors import InputError, TraceError
from oomcheck.guesses import stated
from oomcheck.integrations import placement
from oomcheck.integrations.bitsandbytes import layers as bitsandbytes
from oomcheck.integrations.bitsandbytes import real as real_bitsandbytes
from oomcheck.integrations.transformers import device_map
from oomcheck.meta.state import slot
from oomcheck.patching import patch_on_import, wrap_on_import
from oomcheck.releases import release_of
from oomcheck.tracing.annotator import annotator

_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only", "trust_remote_code")
_remote_code_allowed = [False]


@contextlib.contextmanager
def remote_code(allowed: bool) -> Iterator[None]:
    _remote_code_allowed.append(allowed)
    try:
        yield
    finally:
        _remote_code_allowed.pop()


def _guard_remote_code(fetch: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
    """Fetches a model's own code only if the config allows it. A factory's `trust_remote_code=True` is not enough."""
    if not _remote_code_allowed[-1]:
        remedy = "If you trust that code, set `trust_remote_code: true` beside it."
        raise InputError(f"{name} needs code of its own to run", remedy, key="model")
    return fetch(name, *args, **kwargs)


def uninitialised() -> Any:
    try:
        return import_module("transformers.initialization").no_init_weights()
    except ModuleNotFoundError:
        return import_module("transformers.modeling_utils").no_init_weights()


def dtype_key() -> str:
    """What the installed transformers calls a model's dtype, in a config and as an argument."""
    return "dtype" if release_of("transformers") >= (4, 56) else "torch_dtype"


def override_config(config: Any, changes: dict[str, Any]) -> None:
    """Sets these attributes of a config. A mapping given for a part's config changes that part, key by key."""
    for name, value in changes.items():
        part = getattr(config, name, None)
        if isinstance(value, dict) and hasattr(part, "to_dict"):
            override_config(part, value)
        else:
            setattr(config, name, value)


def _quantize_as_asked(model: Any, asked: dict[str, Any]) -> None:
    """Quantises the model's linear layers. `asked` holds the fields of a `BitsAndBytesConfig`."""
    if not (asked.get("load_in_4bit") or asked.get("load_in_8bit")):
        reason = (
            f"The factory loads a model quantised with {asked.get('quant_method')}, whose kernels cannot be traced."
        )
        raise TraceError(reason, "Load the unquantised model, and set `model.quantization`.")
    kind = "nf4" if asked.get("load_in_4bit") else "int8"
    dtype = _as_dtype(asked.get("bnb_4bit_compute_dtype") or torch.float32)
    double = bool(asked.get("bnb_4bit_use_double_quant"))
    layers = bitsandbytes.eligible_layers(model)
    if next(model.parameters()).is_meta:
        bitsandbytes.quantize(layers, kind, dtype, double=double)
    elif real_bitsandbytes.is_installed():
        real_bitsandbytes.load_quantised(model, asked)
    else:
        bitsandbytes.load_quantised(model, layers, kind, dtype, double=double)
    model.config._is_quantized = True
    setattr(model, "is_loaded_in_4bit" if kind == "nf4" else "is_loaded_in_8bit", True)


def _as_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    """Takes the place of `PreTrainedModel.from_pretrained`, which moves or shards each weight as it reads it."""
    with slot.tracing.host.piecewise() if slot.tracing else contextlib.nullcontext():
        return _built(cls, pretrained_model_name_or_path, **options)


def _built(cls: Any, name: Any, config: Any = None, **options: Any) -> Any:
    """Builds the model from its config, then quantises and places it as the options ask."""
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    if adapter := _adapter_at((options.get("adapter_kwargs") or {}).get("_adapter_model_path") or name, hub):
        is_whole = os.path.isfile(os.path.join(name, "config.json"))
        name = name if is_whole else adapter.base_model_name_or_path
    if hasattr(config, "to_dict"):
        config = copy.deepcopy(config)
    else:
        config = cls.config_class.from_pretrained(config or name, **hub)
    default = "auto" if release_of("transformers") >= (5,) else torch.float32
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or default
    dtype = (getattr(config, dtype_key(), None) or torch.float32) if dtype == "auto" else dtype
    asked = options.pop("quantization_config", None) or getattr(config, "quantization_config", None) or {}
    asked = asked.to_dict() if hasattr(asked, "to_dict") else dict(asked)
    asked |= {key: value for key, value in options.items() if key.startswith(("load_in_", "bnb_4bit_")) and value}
    if asked.get("dequantize"):
        asked = {}
        vars(config).pop("quantization_config", None)
    attention = options.pop("attn_implementation", None)
    override_config(config, {key: value for key, value in options.items() if hasattr(config, key)})
    chosen = {"attn_implementation": attention} if attention else {}
    chosen |= {key: value for key, value in options.items() if _is_own_argument(cls, config, key)}
    with uninitialised():
        model = cls._from_config(config, **{dtype_key(): _as_dtype(dtype)}, **chosen)
    _keep_in_fp32(model, _as_dtype(dtype))
    model.tie_weights()
    model.name_or_path = model.config.name_or_path = str(name)
    if model.can_generate():
        with contextlib.suppress(OSError):  # many models have no such file
            model.generation_config = import_module("transformers").GenerationConfig.from_pretrained(name, **hub)
    if asked:
        _quantize_as_asked(model, asked)
    places = options.get("device_map")
    if device_map.spreads(places) and not asked:
        device_map.spread(model, places, options.get("max_memory"))
    elif device_map.names_a_card(places) and not next(model.parameters()).is_meta:
        annotator().guess(stated("The factory's `device_map` is taken to put the whole model on this one card."))
        if not asked:
            with torch.cuda.device(device_map.only_card(places)):
                placement.load_onto_card(model)
    if adapter:
        adapter.inference_mode = True
        model.add_adapter(adapter)
        model.requires_grad_(False)
    return (model.eval(), placement.nothing_amiss()) if options.get("output_loading_info") else model.eval()


def _adapter_at(name: Any, hub: dict[str, Any]) -> Any:
    """The config of the PEFT adapter that this name holds, or None. From `maybe_load_adapters` in transformers."""
    utils = import_module("transformers.utils")
    where = {key: value for key, value in hub.items() if key != "trust_remote_code"}
    if (
        name is None
        or not utils.is_peft_available()
        or not (file := utils.find_adapter_config_file(str(name), **where))
    ):
        return None
    return import_module("peft").PeftConfig.from_pretrained(os.path.dirname(file))


def _keep_in_fp32(model: Any, dtype: torch.dtype) -> None:
    """Widens the weights that `from_pretrained` keeps in fp32, as its `_get_dtype_plan` names them."""
    names: list[str] = []
    if dtype == torch.float16:
        names += model._keep_in_fp32_modules or ()
    if dtype in (torch.float16, torch.bfloat16):
        names += getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    placement.widen(model, names)


def _is_own_argument(cls: Any, config: Any, name: str) -> bool:
    """Whether an option belongs to the model's constructor and not its config, as BERT's `add_pooling_layer` does."""
    return name in inspect.signature(cls.__init__).parameters and not hasattr(config, name)


def skip_weights() -> None:
    patch_on_import("transformers.modeling_utils", "PreTrainedModel.from_pretrained", classmethod(from_pretrained))
    wrap_on_import("transformers.dynamic_module_utils", "get_cached_module_file", _guard_remote_code)
