"""The names of the symbols in which a trace's sizes are written. No other file builds one or takes one apart."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from oomcheck.trace.labels import Label

Shape = Mapping[str, int]
"""A value for every symbol."""
Value = TypeVar("Value")

BATCH = "batch"
_KEPT = "kept."
KEPT_ROWS = f"{_KEPT}rows"
"""The samples of an evaluation so far, this batch's included."""
BALLAST_COUNTS = "ballast.counts"
"""1, or 0 where the skipped steps are replayed in place of what stands for all that they left behind."""


class Suffix(Label):
    """What a symbol says of its dim."""

    LENGTH = ""
    """The length to which the batch is padded."""
    TOTAL = ".total"
    """The sum of the samples' own lengths."""
    PADDED = ".padded"
    """1 if some sample is shorter than the padded length, else 0."""

    def of(self, dim: str) -> str:
        return dim + self.value


def suffix_of(symbol: str) -> Suffix:
    return next((suffix for suffix in (Suffix.TOTAL, Suffix.PADDED) if symbol.endswith(suffix.value)), Suffix.LENGTH)


def dim_of(symbol: str) -> str:
    return symbol.removesuffix(suffix_of(symbol).value)


def kept_length(dim: str) -> str:
    """The symbol for the longest length of a dim in an evaluation so far."""
    return _KEPT + dim


def dims_of(symbols: Iterable[str]) -> list[str]:
    """The symbols that are a dim's own name: not `batch`, and none with a dot."""
    return [symbol for symbol in symbols if symbol != BATCH and "." not in symbol]


def weight(shapes: Mapping[str, np.ndarray]) -> np.ndarray:
    """The padded size of each batch, which ranks batches before there is a trace.

    A length of 0 counts as 1, so that a picture with no boxes still weighs something.
    """
    return np.asarray(np.prod([np.maximum(shapes[name], 1.0) for name in (BATCH, *dims_of(shapes))], 0))


def symbol_value(values: Mapping[str, Value], symbol: str) -> Value:
    """Looks a symbol up. Outside an evaluation that keeps its outputs, what is kept is the one batch."""
    if symbol not in values and symbol.startswith(_KEPT):
        symbol = BATCH if symbol == KEPT_ROWS else symbol.removeprefix(_KEPT)
    return values[symbol]
