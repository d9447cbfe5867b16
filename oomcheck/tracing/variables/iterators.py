"""The state that Python's own iterators hide: what each draws on, how far it has come, and how to move it on."""

import ctypes
import gc
import itertools
import operator
import re
from collections import deque
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

import numpy as np

_BY_INDEX: type = type(iter(np.empty(0)))
"""The type of the iterator over anything with only a `__getitem__`, which may be a dataset."""
_OF_SEQUENCES: tuple[type, ...] = (_BY_INDEX, type(iter([])), type(iter(())))
_VIEWS: dict[type, Callable[[Any], Any]] = {
    type(iter(set())): lambda items: items,
    **{type(iter(view({}))): view for view in (dict.keys, dict.values, dict.items)},
}
OF_CONTAINERS = frozenset({*_OF_SEQUENCES, *_VIEWS, type(iter(range(0))), type(reversed([]))})
OF_RANGES = (type(iter(range(0))), type(iter(range(1 << 64))))
WRAPPERS: tuple[type, ...] = (enumerate, zip, map, filter, itertools.islice, itertools.chain, itertools.zip_longest)
"""The iterators that pass on the items of others and keep none, unlike `cycle` and `tee`."""


# Neither count can be set from Python, and to draw on these two would make every batch. The layouts are those of
# CPython's Objects/enumobject.c and Modules/itertoolsmodule.c.
class _Enumerate(ctypes.Structure):
    _fields_ = (("count", ctypes.c_ssize_t),)


class _Slice(ctypes.Structure):
    _fields_ = (("inner", ctypes.c_void_p), *((name, ctypes.c_ssize_t) for name in ("next", "stop", "step", "count")))


def _fields(iterator: Any) -> Any:
    """A writable view of the C fields of an `enumerate` or an `islice`."""
    return (_Enumerate if type(iterator) is enumerate else _Slice).from_address(id(iterator) + object.__basicsize__)


def sources(iterator: Any) -> list[Iterator[Any]]:
    """The iterators that a wrapper holds, or that a generator does in its variables and for its `for` loops."""
    held = gc.get_referents(iterator, iterator.gi_frame if type(iterator) is GeneratorType else None)
    if type(iterator) in WRAPPERS:
        held += [each for group in held if type(group) is tuple for each in group]
    # The type is asked, since an object of the script's may answer for its `__class__` with code of its own.
    return [each for each in held if hasattr(type(each), "__next__")]


def _first_pass(iterator: Any) -> Any:
    """What a `cycle` draws on until it starts to repeat, and then None. Any other iterator is returned as it is."""
    return next(iter(sources(iterator)), None) if type(iterator) is itertools.cycle else iterator


def container_of(iterator: Any) -> Any:
    """The list, tuple, array, set or view of a dict that an iterator goes through from the front, or None."""
    kind = type(inner := _first_pass(iterator))
    if kind in _OF_SEQUENCES:
        return inner.__reduce__()[1][0]
    tables = (each for each in gc.get_referents(inner) if isinstance(each, dict | set | frozenset))
    return _VIEWS[kind](table) if kind in _VIEWS and (table := next(tables, None)) else None


def only_ends(iterator: Any) -> bool:
    """Whether an iterator is an `islice` that leaves out no more items before its end."""
    if type(iterator) is not itertools.islice:
        return False
    fields = _fields(iterator)
    return bool(fields.inner and fields.step == 1 and fields.next == fields.count <= fields.stop)


def position(iterator: Any) -> int | None:
    """The items left in an iterator that ends, or else a number that rises with each item by one. None if unknown."""
    kind = type(iterator)
    if kind is itertools.cycle:  # later passes bring no new item
        return position(inner) if type(inner := _first_pass(iterator)) in OF_CONTAINERS else None
    if kind in OF_CONTAINERS or kind is itertools.repeat:
        return left if (left := operator.length_hint(iterator, -1)) >= 0 else None
    if kind is enumerate:
        return int(_fields(iterator).count)
    if kind is itertools.islice and (fields := _fields(iterator)).stop >= 0:
        return int(fields.stop - fields.count)
    if kind is itertools.count and (found := re.fullmatch(r"count\((-?\d+)(?:, ([1-9]\d*))?\)", repr(iterator))):
        return int(found[1]) // int(found[2] or 1)
    return None


def move_to(iterator: Any, target: int) -> None:
    """Moves an iterator on to a position, never back."""
    distance = target - (position(iterator) or 0)
    move_on(iterator, max(distance if type(iterator) in (enumerate, itertools.count) else -distance, 0))


def move_on(iterator: Any, count: int) -> None:
    """Moves an iterator on as if it had taken `count` more items. What a wrapper draws on stays where it is."""
    kind = type(iterator)
    if kind is enumerate:
        _fields(iterator).count += count
    elif kind is itertools.islice:
        fields = _fields(iterator)
        fields.count, fields.next = (min(each + count, fields.stop) for each in (fields.count, fields.next))
    elif kind is _BY_INDEX and count:
        iterator.__setstate__(iterator.__reduce__()[2] + count)
    else:
        deque(itertools.islice(iterator, count), 0)
