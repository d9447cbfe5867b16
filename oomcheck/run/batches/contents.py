"""Takes a loader's batch apart: what its shape is, and how to keep it for later."""

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oomcheck.meta.storage import is_meta
from oomcheck.run.batches.records import Measures
from oomcheck.run.batches.values import Measured, measures_of

_DEEPEST, _FEW_PARTS = 4, 32
_LARGE = 4096
_ones: dict[torch.dtype, list[Tensor]] = {}


class Description(NamedTuple):
    samples: int
    structure: tuple[tuple[str, int], ...]
    """The path and rank of each tensor or array."""
    sizes: tuple[int, ...]
    """The axes of all those tensors and arrays, one after another."""
    elements: int
    largest: int
    parts: Measured

    @property
    def values(self) -> tuple[float, ...]:
        """The respects in which it may differ from a batch of the same shape."""
        return *self.parts.contents, *self.parts.numbers

    @property
    def is_padded(self) -> bool:
        """Whether a mask in it holds both of its values."""
        return any(kinds == {0, 1} for _, kinds in self.parts.kinds)

    @property
    def of_shape(self) -> dict[Hashable, float]:
        totals = ("samples", self.samples), ("elements", self.elements), ("largest", self.largest)
        return dict([*totals, *enumerate(self.sizes)])

    def measures_with(self, **more: float) -> Measures:
        """Every respect in which it may be larger than another batch, or of another kind."""
        named = zip(self.parts.names, self.values, strict=True)
        return Measures(dict([*more.items(), *self.of_shape.items(), *named]), self.parts.kinds)


def map_arrays(batch: Any, function: Callable[[str, Any], Any], path: str = "", depth: int = 0) -> Any:
    """A copy of the batch's containers, with `function` applied to each tensor, array and text.

    A sample's list of words or letters counts as one text, as long as the list or its longest item.
    """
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
        is_text = depth > 1 and type(batch) is list and set(map(type, batch)) == {str}
        if is_text:
            function(path, max(batch, key=len).ljust(len(batch)))
        if is_text or (batch and isinstance(batch[0], int | float)):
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
    """Measures a batch. `samples` is None where only the batch itself can tell."""
    found = arrays_in(batch)
    arrays = [(path, value) for path, value in found if not isinstance(value, str)]
    texts = [len(value) for _, value in found if isinstance(value, str)]
    # A script that tokenizes in its loop pads every text to the longest.
    counts = [math.prod(value.shape) for _, value in arrays] or [max(texts, default=1)] * max(len(texts), 1)
    return Description(
        samples=samples or next((value.shape[0] for _, value in arrays if value.ndim), len(texts) or 1),
        structure=tuple((path, value.ndim) for path, value in arrays),
        sizes=tuple(size for _, value in arrays for size in value.shape),
        elements=sum(counts),
        largest=max(counts),
        parts=measures_of(batch),
    )


def sample_shapes(sample: Any, depth: int = 0) -> list[tuple[int, ...]]:
    """The shape of each field of one sample, before the collator pads it. A text or a list has its length."""
    if isinstance(sample, Tensor | np.ndarray):
        return [tuple(sample.shape)] if sample.ndim else []
    if hasattr(type(sample), "iloc"):  # one of pandas'
        return [sample.shape]
    if hasattr(sample, "getbands"):  # one of Pillow's
        return [(sample.height, sample.width)]
    if isinstance(sample, str | bytes | list | tuple):
        is_record = isinstance(sample, tuple) or (isinstance(sample, list) and not depth)
        if not is_record or all(isinstance(each, int | float) for each in sample):
            return [(len(sample),)]
        fields: Iterable[Any] = sample
    else:
        fields = (sample if isinstance(sample, Mapping) else getattr(sample, "__dict__", {})).values()
    return [shape for each in fields for shape in sample_shapes(each, depth + 1)] if depth < _DEEPEST else []


def sample_sizes(sample: Any) -> tuple[int, ...]:
    """Every respect in which one sample may be larger than another: each field's elements, and its axes."""
    return tuple(size for shape in sample_shapes(sample) for size in with_product(shape))


def with_product(axes: Sequence[Any]) -> Sequence[Any]:
    """The axes, led by their product if there are several."""
    return (math.prod(axes), *axes) if len(axes) > 1 else axes


def _is_large_float(value: Any) -> bool:
    is_plain = type(value) is Tensor and not is_meta(value) and value.layout == torch.strided
    return is_plain and (value.is_floating_point() or value.dtype == torch.uint8) and value.numel() > _LARGE


def fresh_copy(batch: Any) -> Any:
    """A copy that the script may write to, since one batch may be fed again.

    Large floats are shared: what the script writes to pixels changes no size.
    """

    def fresh(_: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.copy(value)
        return value.detach() if _is_large_float(value) else value.clone()

    return map_arrays(batch, fresh)


def in_own_memory(batch: Any) -> Any:
    """The batch with each tensor copied out of shared memory."""
    return map_arrays(
        batch, lambda _, value: value.clone() if isinstance(value, Tensor) and value.is_shared() else value
    )


def without_large_floats(batch: Any) -> Any:
    """The batch with shared ones in place of its large floats, so that they take no memory of their own."""
    return map_arrays(batch, lambda _, each: shared_ones(each.shape, each.dtype) if _is_large_float(each) else each)


def for_sending(batch: Any) -> Any:
    """The batch with each large float tensor as a single expanded 1.

    Sending a large tensor from a worker takes as long as making it.
    """
    return map_arrays(batch, lambda _, each: each.new_ones(()).expand(each.shape) if _is_large_float(each) else each)


def reduce_by_value(tensor: Tensor) -> Any:
    """How to pickle only the tensor's own values, or None.

    PyTorch's own way writes a view's whole storage, and is slow for a small tensor.
    """
    try:
        return _from_array, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # NumPy has no bfloat16, and nothing sparse
        return None


def _from_array(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).clone()


def shared_ones(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor of ones that is a view of a buffer which such tensors share."""
    count, buffers = math.prod(shape), _ones.setdefault(dtype, [])
    if (held := len(buffers[-1]) if buffers else 0) < count:
        buffers.append(torch.ones(max(count, 5 * held // 4), dtype=dtype, device="cpu"))
    return buffers[-1][:count].view(shape)


def is_shared_ones(value: Any) -> bool:
    return type(value) is Tensor and any(value._base is each for each in _ones.get(value.dtype, ()))


def bytes_of(batch: Any) -> int:
    """About how many bytes it takes to keep the batch."""
    arrays = (value for _, value in arrays_in(batch) if not isinstance(value, str) and not is_shared_ones(value))
    return 1024 + sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays)


@dataclasses.dataclass(frozen=True)
class _Items:
    """Stands for a long container. Its text is the same in every pass."""

    count: int
    identities: int = dataclasses.field(repr=False)


def settings_of(value: Any, depth: int = 0, *, in_brief: bool = False) -> Hashable:
    """What a script may change in a dataset or a collator between two epochs, such as a limit on the length.

    `in_brief` knows a long container by its length alone.
    """
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor | np.ndarray):
        return tuple(value.shape)
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else None
    if parts is not None and len(parts) > _FEW_PARTS:
        # The array's bytes are the items' addresses. `id` would call the worker's audit hook for each.
        return _Items(len(parts), 0 if in_brief else hash(np.fromiter(parts, object, len(parts)).tobytes()))
    parts = getattr(value, "__dict__", {}).values() if parts is None else parts
    return (
        tuple(settings_of(part, depth + 1, in_brief=in_brief) for part in parts)
        if depth < _DEEPEST and len(parts) <= _FEW_PARTS
        else None
    )
