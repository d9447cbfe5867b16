"""Takes a loader's batch apart: what its shape is, and how to give it symbolic sizes."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oomcheck.meta.storage import is_meta
from oomcheck.meta.symbolic.sizes import Size
from oomcheck.meta.values import reading
from oomcheck.meta.values.recipes import Origin, define

_DEEPEST = 4
_IGNORED_LABEL = -100
"""The default `ignore_index` of PyTorch's losses."""


class Description(NamedTuple):
    samples: int
    structure: tuple[tuple[str, int], ...]
    """The path and rank of each tensor or array."""
    sizes: tuple[int, ...]
    """Those of all of them, one after another."""
    elements: int
    largest: int
    padded: bool
    """Whether a mask among them holds a zero."""
    content: int
    plain: bool
    """Whether all of them are dense tensors, which can take symbolic sizes."""


def map_arrays(batch: Any, function: Callable[[str, Any], Any], path: str = "", depth: int = 0) -> Any:
    """A copy of the batch's containers, with `function` applied to each tensor, array and text."""
    if isinstance(batch, Tensor | np.ndarray | str):
        return function(path, batch)
    if depth == _DEEPEST:
        return batch

    def inner(key: object, value: Any) -> Any:
        return map_arrays(value, function, f"{path}.{key}", depth + 1)

    if isinstance(batch, MutableMapping):
        made: Any = copy.copy(batch)
        for key, value in list(batch.items()):
            made[key] = inner(key, value)
        return made
    if isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], int | float):
            return batch if not isinstance(batch, list) else list(batch)
        items = [inner(index, value) for index, value in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if hasattr(batch, "__dict__") and not callable(batch) and (dataclasses.is_dataclass(batch) or depth < 2):
        made = copy.copy(batch)
        vars(made).update({key: inner(key, value) for key, value in vars(batch).items()})
        return made
    return batch


def arrays_in(batch: Any) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def note(path: str, value: Any) -> Any:
        found.append((path, value))
        return value

    map_arrays(batch, note)
    return found


def describe(batch: Any, samples: int | None) -> Description:
    """`samples` is None where only the batch itself can tell."""
    found = arrays_in(batch)
    arrays = [(path, value) for path, value in found if not isinstance(value, str)]
    texts = [len(value) for _, value in found if isinstance(value, str)]
    # A script that tokenizes in its loop pads every text to the longest.
    counts = [math.prod(value.shape) for _, value in arrays] or [max(texts, default=1)] * max(len(texts), 1)
    # NumPy is several times as quick on such small arrays.
    integers = [value if is_meta(value) else value.numpy() for _, value in arrays if _holds_integers(value)]
    masks = [value for value in integers if value.min() >= 0 and value.max() <= 1]
    content = sum(int(((value != 0) & (value != _IGNORED_LABEL)).sum()) for value in integers)
    return Description(
        samples=samples or next((value.shape[0] for _, value in arrays if value.ndim), len(texts) or 1),
        structure=tuple((path, value.ndim) for path, value in arrays),
        sizes=tuple(size for _, value in arrays for size in value.shape),
        elements=sum(counts),
        largest=max(counts),
        padded=any(bool(mask.any()) and not bool(mask.all()) for mask in masks),
        content=content + max(texts, default=0) * len(texts),
        plain=bool(arrays)
        and not isinstance(batch, torch.nn.utils.rnn.PackedSequence)
        and all(type(value) is Tensor and value.layout == torch.strided and value.is_cpu for _, value in arrays),
    )


def _holds_integers(value: Any) -> bool:
    """Ids, labels and masks of sequences. Bytes are pixels."""
    kinds = (torch.int64, torch.int32, torch.bool)
    return type(value) is Tensor and value.is_cpu and value.ndim == 2 and value.dtype in kinds and value.numel() > 0


def sample_sizes(sample: Any) -> tuple[int, ...]:
    """The size of each field of one sample, before the collator pads it."""
    fields = sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, tuple) else [sample]
    if isinstance(sample, list) and sample and not isinstance(sample[0], int | float):
        fields = sample
    return tuple(map(_size, fields))


def _size(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return math.prod(value.shape)
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    return len(value) if isinstance(value, str | list | tuple) else 1


def fresh_copy(batch: Any) -> Any:
    """The script may write to a batch, and the same one may be fed again."""
    return map_arrays(batch, lambda _, value: value.clone() if isinstance(value, Tensor) else copy.copy(value))


def with_symbols(batch: Any, sizes: list[Size]) -> Any:
    """The batch as CPU tensors that are not really made, with these sizes and its true values."""
    remaining = iter(sizes)

    def convert(_: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        made = reading.on_cpu([next(remaining) for _ in value.shape], value.dtype, like=value)
        return define(made, lambda _: value, frozenset(), Origin.DATA)

    return map_arrays(batch, convert)
