"""What a job and the stand-ins can say about their memory. On a real GPU nobody listens; the tracer does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from oomcheck.guesses import Guess
from oomcheck.trace.labels import Category
from oomcheck.trace.lengths import spread_lengths

SymbolValues = Mapping[str, Any]
"""A value, perhaps symbolic, for each symbol of a trace."""


class Annotator:
    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Marks a block in which a batch is made, as by a loader."""
        yield

    def guess(self, guess: Guess) -> None:
        """Notes an assumption about something that could not be observed."""

    def worse_of_both(self, key: str) -> bool:
        """The value for a config key that is left open: true, and false in another pass if this is a trace."""
        return True

    def built(self, models: Mapping[str, nn.Module]) -> None:
        """Notes that the models exist. They are not yet wrapped or sharded."""

    def note(self, tensor: Tensor, sentence: str) -> Tensor:
        """Attaches a sentence that the report shows when this tensor fails or dominates. Returns the tensor."""
        return tensor

    def label(self, tensor: Tensor, category: Category, name: str = "") -> None:
        """Counts a tensor under one of the report's categories."""

    def stand_in(self, tensor: Tensor, most: int | None = None) -> Tensor:
        """Marks an input whose values are made up. They are the `most` that it can hold, if that is known."""
        return tensor

    @contextmanager
    def scripted(self, name: str) -> Iterator[None]:
        """Marks a block that runs a function which the job had handed to TorchScript."""
        yield

    def lengths(self, sizes: SymbolValues, dim: str) -> Tensor:
        """The lengths of the batch's samples, on the CPU."""
        return torch.tensor(spread_lengths(sizes, dim))

    @contextmanager
    def section(self, operator: str, category: Category | None = None) -> Iterator[None]:
        """Names what is allocated inside, and what its backward allocates."""
        yield


_active = [Annotator()]


def annotator() -> Annotator:
    return _active[-1]


@contextmanager
def annotated_by(other: Annotator) -> Iterator[None]:
    _active.append(other)
    try:
        yield
    finally:
        _active.pop()
