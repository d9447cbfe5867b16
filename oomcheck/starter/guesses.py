"""Guesses from names and layers: a value for an argument, and the tensors that an input could be."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

Spec = dict[str, Any]
DIMS = {"length": 128, "size": 224, "depth": 32, "samples": 16000}
"""The dims that guessed shapes are written in, at their first values."""
OTHER_SIZES: tuple[dict[str, int], ...] = ({}, {"size": 32}, {"size": 28}, {"size": 64}, {"size": 256}, {"length": 32})

_ARGUMENTS: tuple[tuple[str, Any], ...] = (
    (r"drop|^p$", 0.1),
    (r"vocab|n_?token", 32000),
    (r"class|labels", 10),
    (r"heads?$", 8),
    (r"layers|depth|blocks", 4),
    (r"^(in|n|num)_?ch", 3),
    (r"kernel", 3),
    (r"stride", 1),
    (r"patch", 16),
    (r"(img|image)_?size", 224),
    (r"max_?(seq|len|pos)|block_size|context", 1024),
)
_LABELS = re.compile(r"^(labels?|targets?|y)$")
_IDS = re.compile(r"ids?$|tokens?$|^idx|text|^src$|^tgt$")
_SPECTROGRAMS: list[Spec] = [
    {"shape": ["batch", *shape]}
    for bins in (80, 161, 128, 64, 40)
    for shape in ([1, bins, "length"], ["length", bins], [bins, "length"])
]


def argument(name: str, annotation: object) -> Any:
    """A likely value for an argument, from its annotation and its name."""
    written = getattr(annotation, "__name__", annotation)
    if written in ("bool", "float"):
        return False if written == "bool" else 0.1
    return next((value for pattern, value in _ARGUMENTS if re.search(pattern, name.lower())), 256)


def is_labels(name: str) -> bool:
    return bool(_LABELS.match(name))


def tensors(name: str, model: nn.Module | None) -> list[Spec]:
    """The tensors that the input `name` could be, the likeliest first."""
    ids: Spec = {"shape": ["batch", "length"], "dtype": "int64"}
    one_id: Spec = {"shape": ["batch"], "dtype": "int64"}
    if re.search(r"(^|_)len(gth)?s?$", name):
        return [{"lengths_of": "length"}]
    if "mask" in name:
        return [{"mask_of": "length"}, {"mask_of": "length", "dtype": "bool"}]
    if re.match(r"t$|time_?steps?$", name):
        return [one_id, {"shape": ["batch"]}]
    found = [spec for layer in (model.modules() if model else ()) for spec in _taken_by(layer)]
    found = [*found[:4], {"shape": ["batch", 3, "size", "size"]}, {"shape": ["batch", "samples"]}, ids, *found[4:]]
    found = [*found[:7], *_SPECTROGRAMS, *found[7:]]
    found = [ids, one_id, *found] if is_labels(name) or _IDS.search(name) else found
    return list({repr(spec): spec for spec in found}.values())


def _taken_by(layer: nn.Module) -> Iterator[Spec]:
    """The inputs that a layer would take if it came first in the model."""
    shapes: list[list[int | str]] = []
    if isinstance(layer, nn.Embedding):
        yield {"shape": ["batch", "length"], "dtype": "int64"}
    elif isinstance(layer, nn.Conv2d):
        shapes = [[layer.in_channels, "size", "size"]]
    elif isinstance(layer, nn.Conv3d):
        shapes = [[layer.in_channels, "depth", "depth", "depth"]]
    elif isinstance(layer, nn.Conv1d):
        shapes = [[layer.in_channels, "length"], ["length", layer.in_channels], [layer.in_channels, "samples"]]
    elif isinstance(layer, nn.RNNBase):
        shapes = [["length", layer.input_size]]
    elif isinstance(layer, nn.MultiheadAttention):
        shapes = [["length", layer.embed_dim]]
    elif isinstance(layer, nn.Linear):
        shapes = [[layer.in_features], ["length", layer.in_features]]
    yield from ({"shape": ["batch", *shape]} for shape in shapes)
