"""Counts the tensors that only seem to be on the CPU: weights before they are moved, and state that is offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from oomcheck.meta.call_sites import current_line

_NOTABLE = 2**20
"""Finding the line costs time, so it is not done for every small rise."""


@dataclass
class Host:
    held: int = 0
    most: int = 0
    line: str = ""
    """The line at which `held` reached `most`."""
    queued: int = 0
    """What the workers of the loaders keep ready."""

    def hold(self, size: int) -> None:
        self.held += size
        if self.held > self.most:
            self.most, self.line = self.held, current_line() if size > _NOTABLE else self.line

    @contextmanager
    def piecewise(self) -> Iterator[None]:
        """Leaves the peak of a block out of `most`, though what the block leaves behind still counts.

        It is for work that really holds only a piece at a time of what is traced whole.
        """
        before = self.most, self.line
        yield
        if self.held <= before[0]:
            self.most, self.line = before
        else:
            self.most = self.held
