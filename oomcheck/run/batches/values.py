"""Measures all that a size may follow in a batch: its parts' sizes and kinds, the lengths that it names, its padding.

A batch of one fixed shape is often cut down by the script, as in `x[:, : mask.sum(1).max()]`. No measure is negative.
"""

import functools
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from numbers import Real
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oomcheck.meta.storage import is_meta
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import as_numbers, really
from oomcheck.run.batches.records import MOST_KINDS

_IGNORED_LABEL = -100
"""The default `ignore_index` of PyTorch's losses."""
_DEEPEST, _MOST_PARTS, _MOST_FIELDS = 8, 8192, 64
"""A sample may hold a reference to its whole dataset. A mapping with more keys is a table, and no record."""
_MOST_AXES, _MOST_FLOATS = 3, 2**18
"""An array with more axes, or with more floats or bytes, holds pictures or sound."""
_LONGEST_RECORD = 8
"""A tuple or a row of integers with no more items is a record, such as a height and a width, and no sequence."""
_MOST_SHARED = 1024
"""An epoch has up to a million descriptions, so they share what is equal in them."""
_WITHOUT_PARTS = (Tensor, Real, str, bytes, Set, type, type(None), ModuleType, torch.nn.Module)
_Field = tuple[Hashable, ...]
"""The keys that lead to a part. The items of one list have the same."""


class Measured(NamedTuple):
    contents: tuple[float, ...]
    """Of each field, the total size of its parts and the most in each measure.

    The very first is the logarithm of the product of the others, since attention or a joiner multiplies two lengths.
    """
    numbers: tuple[float, ...]
    """The largest of each number that stands by itself. One may be a length, or only a count."""
    names: tuple[Hashable, ...]
    """Of the contents, and then of the numbers."""
    kinds: tuple[tuple[Hashable, frozenset[Hashable]], ...]


def measures_of(batch: Any) -> Measured:
    measures: dict[_Field, list[float]] = {}
    numbers: dict[_Field, float] = {}
    kinds: dict[Hashable, set[Hashable]] = defaultdict(set)
    for field, part in itertools.islice(_parts(batch, ()), _MOST_PARTS):
        values = _readable(part) if isinstance(part, Tensor | np.ndarray) else None
        sizes, distinct = tuple(_sizes(part)), _distinct(values)
        for respect, found in _kinds(part, sizes, distinct):
            if len(known := kinds[field, respect]) <= MOST_KINDS:
                known.update(found)
        if isinstance(part, Real):
            numbers[field] = max(numbers.get(field, 0), float(part))
        elif sizes:
            own = [*sizes, *_of_values(values, distinct)]
            total, *most = measures.get(field, [0])
            pairs = itertools.zip_longest(most, own, fillvalue=0)
            measures[field] = [total + own[0], *(max(0, *pair) for pair in pairs)]
    contents = list(itertools.chain.from_iterable(measures.values()))
    return Measured(
        (sum(map(math.log1p, contents)), *contents),
        tuple(numbers.values()),
        _names(tuple((field, len(own)) for field, own in measures.items()), tuple(numbers)),
        tuple(_shared((field, frozenset(own))) for field, own in kinds.items()),
    )


@functools.lru_cache(_MOST_SHARED)
def _shared(kind: tuple[Hashable, frozenset[Hashable]]) -> tuple[Hashable, frozenset[Hashable]]:
    """The equal kind that an earlier batch holds, or else this one."""
    return kind


@functools.lru_cache(_MOST_SHARED)
def _names(counts: tuple[tuple[_Field, int], ...], of_numbers: tuple[_Field, ...]) -> tuple[Hashable, ...]:
    of_contents = ((field, at) for field, count in counts for at in range(count))
    return "product", *of_contents, *((field, "number") for field in of_numbers)


def _distinct(values: np.ndarray | None) -> np.ndarray | None:
    """The distinct values of integers, or of one number for each sample. Sorting more floats would take too long."""
    if values is None or (values.dtype.kind == "f" and values.ndim > 1):
        return None
    ordered = np.sort(values, None)
    return ordered[np.r_[True, ordered[1:] != ordered[:-1]]]


def _kinds(part: Any, sizes: Hashable, distinct: np.ndarray | None) -> Iterator[tuple[str, Iterable[Hashable]]]:
    """The respects in which a part may be of another kind than the same part of another batch, with its values."""
    yield "type", [type(part).__name__]
    if isinstance(part, Tensor | np.ndarray):
        yield "form", [(str(part.dtype), sizes)]
    if distinct is not None:
        yield "value", distinct[: MOST_KINDS + 1].tolist()
    elif isinstance(part, str):  # a long text is not worth keeping
        yield "value", [zlib.crc32(part.encode(errors="replace"))]
    elif isinstance(part, int):
        yield "value", [int(part)]


def _parts(value: Any, field: _Field) -> Iterator[tuple[_Field, Any]]:
    """The value and all that it holds, whatever kind of object it is."""
    yield field, value
    if len(field) < _DEEPEST and not isinstance(value, _WITHOUT_PARTS):
        for key, part in _held_by(value, is_batch=not field):
            yield from _parts(part, (*field, key))


def _held_by(value: Any, *, is_batch: bool) -> Iterable[tuple[Hashable, Any]]:
    """The parts directly inside a value, each with its key."""
    if isinstance(value, np.ndarray):
        return _alike(value.flat if value.dtype == object else ())
    if isinstance(value, list | tuple):
        is_short = len(value) <= _LONGEST_RECORD
        if set(map(type, value)) <= {int, float, bool}:  # tokens, lengths or a record, with the same keys for each
            places = itertools.zip_longest(range(_LONGEST_RECORD), value if is_short else (), fillvalue=0)
            return [("largest", max(value, default=0)), ("sum", sum(value)), *places]
        # PyTorch's collator makes a list of a sample's tuple.
        return enumerate(value) if is_short and (is_batch or isinstance(value, tuple)) else _alike(value)
    if hasattr(type(value), "iloc") and (value.ndim > 1 or len(value) > _MOST_FIELDS):  # one of pandas'
        return ((name, each.to_numpy()) for name, each in value.items()) if value.ndim > 1 else _alike([value.values])
    if isinstance(value, Mapping) or hasattr(type(value), "iloc"):
        return value.items() if len(value) <= _MOST_FIELDS else _alike(value.values())
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__")
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots)]


def _alike(items: Iterable[Any]) -> Iterable[tuple[Hashable, Any]]:
    return zip(itertools.repeat(None), items)


def _sizes(part: Any) -> Iterator[float]:
    """The sizes of a part, that of the whole first."""
    if type(part) is Tensor and part.layout is not torch.strided:
        yield 0 if is_meta(part) or part.is_nested else part._nnz()
    elif isinstance(part, Tensor | np.ndarray):
        yield math.prod(sizes := list(map(hint, part.shape)))
        yield from sizes
    elif isinstance(part, str):
        yield from (len(part), part.count(" "))
    elif isinstance(part, list | tuple | bytes | Set | Mapping):
        yield len(part)
    elif hasattr(type(part), "getbands"):  # one of Pillow's
        yield from (part.height * part.width, part.height, part.width)


def _of_values(values: np.ndarray | None, distinct: np.ndarray | None) -> Iterator[float]:
    if values is not None and distinct is not None and values.dtype.kind != "f":
        yield len(distinct)
    if values is not None and values.ndim < 2:
        yield from (values.max().item(), values.sum(dtype=float).item())
    elif values is not None:
        yield from itertools.chain(_extents(values, -1), _extents(values, 0), _counts(values))


def _readable(array: Any) -> np.ndarray | None:
    """The values in NumPy, without inner axes of one entry.

    None for an array that is too large, empty or unreadable. NumPy is several times as quick as PyTorch on such small
    arrays.
    """
    if isinstance(array, Tensor) and array.layout is not torch.strided:
        return None
    sizes = list(map(hint, array.shape))
    shape = sizes[:1] + [size for size in sizes[1:] if size != 1]
    if isinstance(array, Tensor):
        holds_integers = not array.is_floating_point() and array.dtype is not torch.uint8
    else:
        holds_integers = array.dtype.kind in "bi"
    if len(shape) > _MOST_AXES or 0 in shape or not (holds_integers or math.prod(sizes) <= _MOST_FLOATS):
        return None
    if type(array) is Tensor and array.dtype in (torch.half, torch.bfloat16) and not is_meta(array):
        with really():
            array = array.float()
    values = as_numbers(array)
    return None if values is None else values.reshape(shape)


def _extents(values: np.ndarray, corner: int) -> Iterator[int]:
    """How far each axis is filled, if the value in the first or the last corner pads it from there."""
    filled = values != values.flat[corner]
    for axis, size in enumerate(values.shape):
        used = filled.any(tuple(other for other in range(values.ndim) if other != axis))
        yield size - int((used[::-1] if corner else used).argmax()) if used.any() else 0


def _counts(values: np.ndarray) -> Iterator[int]:
    """The most in one row and the total of what may be no padding. A mask may mark the padding or the rest."""
    marked = [(values != 0) & (values != _IGNORED_LABEL)] if values.dtype.kind in "if" else [values != 0, values == 0]
    for rows in (each.sum(-1) for each in marked):
        yield from (int(rows.max()), int(rows.sum()))
    if values.dtype.kind == "i":
        yield int(np.count_nonzero(values[..., 1:] != values[..., :-1]))  # the tokens, whichever pads them
    if values.dtype.kind == "i" and values.ndim == 2 and values.shape[1] <= _LONGEST_RECORD:
        yield from (*values.max(0).tolist(), int(np.ptp(values, 1).max()))
