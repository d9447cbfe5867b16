"""Every transformers architecture for five tasks, under bf16 autocast."""

import inspect
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tools.reference.real.case import cache_folder
from tools.zoo.shrink import find, small_config

MAPPINGS = {
    "causal-lm": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "masked-lm": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "seq2seq-lm": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "ctc": "MODEL_FOR_CTC_MAPPING_NAMES",
    "speech-seq2seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
}
FEATURE_WIDTHS = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins", "input_dim")
BATCH_SIZE, TOKENS, LABELS, FRAMES, SAMPLES = 8, 512, 64, 1600, 160_000


def makers() -> dict[str, Callable[[], dict[str, Any]]]:
    from transformers.models.auto import modeling_auto

    return {
        f"{task}/{kind}": partial(job, task, kind, class_name)
        for task, mapping in MAPPINGS.items()
        for kind, class_name in getattr(modeling_auto, mapping).items()
    }


def job(task: str, kind: str, class_name: str) -> dict[str, Any]:
    config = small_config(kind, task)
    dims, inputs = speech_inputs(config, class_name) if task in ("ctc", "speech-seq2seq") else text_inputs(config, task)
    return {
        "model": {"huggingface": str(write_folder(task, kind, config)), "task": task},
        "batch_size": BATCH_SIZE,
        "dims": dims,
        "inputs": inputs,
        "training": {"precision": "bf16-mixed"},
    }


def ids(dim: str) -> dict[str, Any]:
    return {"shape": ["batch", dim], "dtype": "int64"}


def text_inputs(config: dict[str, Any], task: str) -> tuple[dict[str, int], dict[str, Any]]:
    """Causal models get full rows, as in pre-training, and the others a padding mask."""
    positions = config.get("max_position_embeddings") or 0
    dims = {"seq": min(TOKENS, positions // 2) if 0 < positions <= TOKENS else TOKENS}
    inputs = {"input_ids": ids("seq"), "labels": ids("seq")}
    if task in ("masked-lm", "seq2seq-lm"):
        inputs["attention_mask"] = {"mask_of": "seq"}
    if task == "seq2seq-lm" and config.get("is_encoder_decoder"):
        dims["target"], inputs["labels"] = dims["seq"] // 2, ids("target")
    return dims, inputs


def speech_inputs(config: dict[str, Any], class_name: str) -> tuple[dict[str, int], dict[str, Any]]:
    import transformers

    try:
        arguments = inspect.signature(getattr(transformers, class_name).forward).parameters
    except (ImportError, AttributeError):
        return text_inputs(config, "causal-lm")
    # A language model that takes audio wants placeholder tokens, which inputs of ones cannot hold. It gets text.
    if "input_ids" in arguments:
        return text_inputs(config, "causal-lm")
    labels = {"labels": ids("tokens")}
    if "input_features" not in arguments:
        return {"samples": SAMPLES, "tokens": LABELS}, {"input_values": {"shape": ["batch", "samples"]}, **labels}
    width = next((value for key in FEATURE_WIDTHS if (value := find(config, key))), 80)
    if "num_mel_bins" in config and "max_source_positions" in config:  # a window of fixed length, time last
        features = ["batch", width, 2 * config["max_source_positions"]]
        return {"tokens": LABELS}, {"input_features": {"shape": features}, **labels}
    inputs = {"input_features": {"shape": ["batch", "frames", width]}, "attention_mask": {"mask_of": "frames"}}
    return {"frames": FRAMES, "tokens": LABELS}, {**inputs, **labels}


def write_folder(task: str, kind: str, config: dict[str, Any]) -> Path:
    path = cache_folder("oomcheck-zoo") / task / kind / "config.json"
    text = json.dumps(config, indent=1)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(text)
        draft.replace(path)
    return path.parent
