"""The usual inputs of a Hugging Face task, for a config that leaves `inputs` out."""

import inspect
from typing import Any

from oomcheck.config.settings import Settings, TensorSettings
from oomcheck.errors import InputError
from oomcheck.guesses import stated
from oomcheck.tracing.annotator import annotator

Specs = dict[str, TensorSettings]
_TOKENS, _LABELS, _SAMPLES, _FRAMES = 2048, 128, 160_000, 1000


def _floats(*shape: int | str) -> TensorSettings:
    return TensorSettings(shape=["batch", *shape])


def _integers(*shape: int | str) -> TensorSettings:
    return TensorSettings(shape=["batch", *shape], dtype="int64")


def _dim(settings: Settings, index: int, default: int, what: str) -> int | str:
    """The name of the config's dim at `index`, or else the default.

    The dims stand, in order, for the input's length and the labels'.
    """
    if index < len(settings.dims):
        return list(settings.dims)[index]
    annotator().guess(
        stated(f"No dim gives the {what}, so {default:,} is assumed. Set it as dim number {index + 1} under `dims`.")
    )
    return default


def _mask(settings: Settings, dim: int | str) -> Specs:
    varies = isinstance(dim, str) and not isinstance(settings.dims[dim], int)
    return {"attention_mask": TensorSettings(mask_of=str(dim))} if varies or _is_padded(settings) else {}


def _is_padded(settings: Settings) -> bool:
    """Whether batches of a fixed length count as padded.

    A mask only adds to what PyTorch's attention needs. flash-attn unpads instead, which can go either way.
    """
    if settings.training.padded is not None:
        return settings.training.padded
    annotator().guess(
        stated(
            "Batches of a fixed length may or may not hold padding, and the worse case is counted. "
            "Set `training.padded` to say which."
        )
    )
    return settings.model.attention != "flash_attention_2" or annotator().worse_of_both("training.padded")


def _text(settings: Settings, config: Any) -> Specs | None:
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or _TOKENS
    tokens = _dim(settings, 0, min(longest, _TOKENS) // 8 * 8, "length in tokens")
    task = settings.model.task
    if task == "seq2seq-lm":
        labels = {"labels": _integers(_dim(settings, 1, _LABELS, "length of the labels"))}
    elif task == "question-answering":
        labels = {"start_positions": _integers(), "end_positions": _integers()}
    elif task == "sequence-classification":
        labels = {"labels": _integers()}
    else:
        labels = {} if task == "base" else {"labels": _integers(tokens)}
    return {"input_ids": _integers(tokens), **_mask(settings, tokens), **labels}


def _speech(settings: Settings, model: Any) -> Specs:
    config = getattr(model.config, "encoder", model.config)
    labels = 1
    if "input_features" not in inspect.signature(model.forward).parameters or model.main_input_name == "input_values":
        sound = {model.main_input_name: _floats(_dim(settings, 0, _SAMPLES, "length in audio samples"))}
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # These models pad every clip to their whole window, so the last dim is the labels' length.
        sound = {"input_features": _floats(config.num_mel_bins, 2 * config.max_source_positions)}
        labels = max(len(settings.dims) - 1, 0)
    elif width := getattr(config, "feature_projection_input_dim", None) or getattr(
        config, "input_feat_per_channel", None
    ):
        sound = {"input_features": _floats(_dim(settings, 0, _FRAMES, "length in frames"), width)}
    else:
        raise _not_known(settings)
    if settings.model.task == "audio-classification":
        return {**sound, "labels": _integers()}
    return {**sound, "labels": _integers(_dim(settings, labels, _LABELS, "length of the labels"))}


def _image(settings: Settings, config: Any) -> Specs:
    size = getattr(config, "image_size", None) or 224
    usual_height, usual_width = (size, size) if isinstance(size, int) else size
    height = _dim(settings, 0, usual_height, "height of the images")
    width = list(settings.dims)[:2][-1] if settings.dims else usual_width
    labels = _integers() if settings.model.task == "image-classification" else _integers(height, width)
    return {"pixel_values": _floats(getattr(config, "num_channels", 3), height, width), "labels": labels}


def _not_known(settings: Settings) -> InputError:
    remedy = "Describe them under `inputs`, with the names that forward takes."
    return InputError(f"the inputs of this {settings.model.task} model cannot be guessed", remedy, key="model.task")


def usual_inputs(settings: Settings, model: Any) -> Specs:
    task = settings.model.task
    if task in ("ctc", "speech-seq2seq", "audio-classification"):
        return _speech(settings, model)
    if task in ("image-classification", "semantic-segmentation"):
        return _image(settings, model.config)
    if task in ("multiple-choice", "object-detection", "image-text-to-text") or model.main_input_name != "input_ids":
        raise _not_known(settings)
    return _text(settings, model.config) or {}
