"""What one pass knows of its compiled code."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from oomcheck.meta.state import current


@dataclass
class Compilation:
    """What a pass knows of the code under `torch.compile`."""

    varying: Collection[str] = ()
    """The dims that differ from batch to batch in the real run, where Dynamo soon compiles for any size."""
    any_size: bool = False
    """Whether to compile for any batch size, whatever the job asks. Such a trace only aims a search."""
    report: Callable[..., None] = lambda *args, **kwargs: None
    """Is told when a compile starts and ends. The time between does not count against the timeout."""
    refused: str = ""
    """Why nothing is to be compiled."""
    graphs: int = 0
    autocast: Any = None
    """The dtype of an autocast block inside a graph, which no hook sees as it runs."""
    left_out: str = ""
    """Why code that Inductor would compile runs as it is."""
    failed: bool = False
    ran_on_symbols: bool = False
    needs_plain_numbers: bool = False
    """Whether Dynamo was handed a symbolic size as a number, which it cannot guard."""


def compilation() -> Compilation:
    return current().part(Compilation)
