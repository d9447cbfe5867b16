"""Looks at one sample without decoding it. Its key is its header, and the sizes of what the dataset holds by then."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from oomcheck.integrations.media import Decoding, Peek, peeking
from oomcheck.run.batches import contents, reading
from oomcheck.tracing.patches import random_draws

_FILES, _HEADER = 2, 5
"""A key holds the headers of so many files, of so many numbers each."""
_FEW_PARTS, _DEEPEST = 16, 2
_LONGEST_PATH = 255
_FILE_SIZE = " on disk"


class Look(NamedTuple):
    """How the samples are looked at."""

    decoding: Decoding
    seed: int = 0
    """The same augmentation for all, so that sizes follow the key alone."""
    variables: tuple[str, ...] | None = ()
    """The dataset's variables whose sizes are wanted, named as in `Seen.variables`. None asks for all."""


class Seen(NamedTuple):
    header: list[float]
    variables: dict[str, int]
    shapes: list[tuple[int, ...]]
    """The shapes of the sample's fields, if it was really loaded."""
    values: tuple[float, ...] = ()
    """What else it may then differ in, such as how far it fills a fixed padding."""


def see(dataset: Any, index: int, look: Look) -> Seen | None:
    """Looks at one sample. None if it raises, or opens no file with a header."""
    sample = None
    if look.decoding is not Decoding.NONE:
        random_draws.seed(look.seed)
    try:
        with peeking(look.decoding, keeps_variables=look.variables != ()) as peek:
            sample = dataset[index]
    except Exception:  # its batch is really read later, and then raises where the script can see it
        return None
    if not peek.headers:
        return None
    shapes = [] if sample is None else contents.sample_shapes(sample)
    if look.decoding is not Decoding.STAND_IN:
        values = contents.describe(sample, 1).values if look.decoding is Decoding.WHOLE else ()
        return Seen(list(peek.headers[0]), _variables(peek, look.variables), shapes, values)
    first = [*itertools.chain(*peek.headers[:_FILES]), *[0] * _FILES * _HEADER][: _FILES * _HEADER]
    totals = len(peek.headers), sum(header[0] for header in peek.headers)
    return Seen([*first, *totals, *itertools.chain(*shapes)], {}, [])


def _variables(peek: Peek, wanted: tuple[str, ...] | None) -> dict[str, int]:
    """The sizes of the dataset's variables, and of the files that they name.

    A transcript is often in hand before the sound is opened, or the path of its file is.
    """
    sizes, ways = {}, None if wanted is None else _ways_to(wanted)
    for depth, variables in enumerate(peek.variables):
        for name, value in _parts(str(depth), variables, 0, ways):
            if not isinstance(value, os.PathLike):
                sizes[name] = value.numel() if isinstance(value, Tensor) else getattr(value, "size", None) or len(value)
            is_wanted = wanted is None or name + _FILE_SIZE in wanted
            if is_wanted and _may_be_a_path(value) and os.fspath(value) not in peek.files:
                with contextlib.suppress(OSError, ValueError):  # it is only a text
                    sizes[name + _FILE_SIZE] = os.path.getsize(value)
    return sizes


@functools.cache
def _ways_to(names: tuple[str, ...]) -> set[str]:
    """The names of these variables, and of every container on the way to them."""
    parts = (name.removesuffix(_FILE_SIZE).split(".") for name in names)
    return {way for each in parts for way in itertools.accumulate(each, "{}.{}".format)}


def _parts(path: str, container: Any, depth: int, ways: set[str] | None) -> Iterator[tuple[str, Any]]:
    """Each part of a container that has a size or may name a file, by name. With `ways`, only the parts named there."""
    for key, value in container.items() if type(container) is dict else enumerate(container):
        name = f"{path}.{key}"
        if ways is not None and name not in ways:
            continue
        if isinstance(value, str | os.PathLike | Tensor) or type(value) in (np.ndarray, list, tuple, dict):
            yield name, value
        if type(value) in (list, tuple, dict) and len(value) <= _FEW_PARTS and depth < _DEEPEST:
            yield from _parts(name, value, depth + 1, ways)


def _may_be_a_path(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and os.sep in value[:_LONGEST_PATH])


def file_of(loader: DataLoader[Any], index: Any) -> str:
    """The first file that a sample opens, or "" if that cannot be told."""
    with reading.seeded(), contextlib.suppress(Exception), peeking(Decoding.NONE) as peek:
        loader.dataset[index]
    return peek.files[0] if peek.files else ""
