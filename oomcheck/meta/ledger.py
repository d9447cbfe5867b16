"""What is asked of the allocator, and who takes that down."""

from typing import Any, NamedTuple, Protocol

import torch

from oomcheck.meta.layouts import Layout
from oomcheck.meta.symbolic.sizes import Size
from oomcheck.trace.format import Certainty
from oomcheck.trace.labels import Category


class Request(NamedTuple):
    size: Size
    shape: tuple[Size, ...] = ()
    dtype: torch.dtype = torch.uint8
    category: Category | None = None
    """Overrides the category of the code that is running."""
    certainty: Certainty = Certainty.EXACT
    spread: float = 1.0
    note: str = ""

    @classmethod
    def of(cls, layout: Layout) -> "Request":
        return cls(layout.nbytes, layout.shape, layout.dtype)


class Ledger(Protocol):
    """Takes down allocations: the recorder of a trace, or the ledger of one operator's rule."""

    def allocate(self, request: Request) -> Any: ...
    def free(self, allocation: Any) -> None: ...
    def use_cublas(self, light: bool) -> None: ...
