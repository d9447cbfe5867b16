"""Cuts a default transformers config to two layers and fills in what it leaves open. No rule names a model."""

import json
import re
from typing import Any

LAYERS = 2
LAYER_COUNT = re.compile(
    r"(\w+_)?num_hidden_layers|n_layers?|num_(encoder_|decoder_)?layers|(\w+_)?(en|de)coder_layers|depth|num_blocks"
)
PER_LAYER = re.compile(r"layer|block_type|_types$|_limits$|_pattern$|^intermediate_size$")


def small_config(kind: str, task: str) -> dict[str, Any]:
    """Where transformers has no default, only the model type: building it then fails with its own error."""
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        config = json.loads(transformers.AutoConfig.for_model(kind).to_json_string(use_diff=False))
    except Exception:
        return {"model_type": kind}
    for part in parts(config):
        cut_layers(part)
        remove_randomness(part)
        fill_gaps(part)
    if task == "causal-lm" and "is_decoder" in config:
        config["is_decoder"] = True
    return config


def parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config and those nested in it."""
    return [config, *(part for value in config.values() if isinstance(value, dict) for part in parts(value))]


def find(config: dict[str, Any], key: str) -> Any:
    return next((part[key] for part in parts(config) if key in part), None)


def cut_layers(config: dict[str, Any]) -> None:
    counts = {key: value for key, value in config.items() if LAYER_COUNT.fullmatch(key) and type(value) is int}
    lists = {
        key: value
        for key, value in config.items()
        if PER_LAYER.search(key) and isinstance(value, list) and len(value) > LAYERS
    }
    lists = {key: value for key, value in lists.items() if len(value) in counts.values() or key == "layers_block_type"}
    config.update({key: min(value, LAYERS) for key, value in counts.items()})
    # A hybrid keeps its first layer and the first of another kind.
    kinds = lists.get("layer_types") or lists.get("layers_block_type") or []
    second = next((index for index, kind in enumerate(kinds) if kind != kinds[0]), 1)
    config.update({key: [value[0], value[min(second, len(value) - 1)]] for key, value in lists.items()})
    if isinstance(config.get("per_layer_config"), dict):  # by the layer's number
        own = {int(number): settings for number, settings in config["per_layer_config"].items()}
        config["per_layer_config"] = {str(new): own[old] for new, old in enumerate((0, second)) if old in own}
    if isinstance(config.get("attention_types"), list):  # [[pattern, repeats], ...]
        pattern = config["attention_types"][0][0]
        config["attention_types"] = [[pattern, LAYERS // len(pattern)]]
    if config.get("num_kv_shared_layers"):
        config["num_kv_shared_layers"] = 0


def remove_randomness(config: dict[str, Any]) -> None:
    for key in config:
        if key.endswith("layerdrop"):
            config[key] = 0.0
        if key == "apply_spec_augment":
            config[key] = False


def fill_gaps(config: dict[str, Any]) -> None:
    heads, width = config.get("num_attention_heads"), config.get("hidden_size")
    if "vocab_size" in config:
        config["vocab_size"] = config["vocab_size"] or 32000
        pad = config.get("pad_token_id", 0)
        if pad in (None, 1) or (type(pad) is int and pad >= config["vocab_size"]):  # the inputs are all ones
            config["pad_token_id"] = 0
    if config.get("is_encoder_decoder"):
        config.update({key: 0 for key in ("pad_token_id", "decoder_start_token_id") if config.get(key) is None})
    if type(heads) is int and type(width) is int:
        if "num_key_value_heads" in config and heads % (config["num_key_value_heads"] or heads + 1):
            config["num_key_value_heads"] = heads
        if config.get("head_dim", 0) is None:
            config["head_dim"] = width // heads
