"""The card that a job is held against."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from oomcheck.guesses import Guess

Platform = Literal["unknown", "linux", "windows", "wsl", "jetson"]


@dataclass(frozen=True)
class Gpu:
    key: str
    name: str
    capacity_bytes: int
    """What CUDA reports as the total."""
    overhead_bytes: int
    """Not available to the allocator: the context, NCCL, and what other processes and ranks hold."""
    margin_bytes: int
    capability: tuple[int, int]
    multiprocessors: int
    other_processes_bytes: int = 0
    """The part of the overhead that other processes hold."""
    other_ranks_bytes: int = 0
    """The part of the overhead that the job's other ranks hold, with their contexts."""
    ecc_bytes: int = 0
    """The part of the capacity that is not there if ECC is on. One of the guesses says so."""
    guesses: tuple[Guess, ...] = ()
    platform: Platform = "unknown"
    """Known only for a local card: one that is named may be in any machine."""
    context_bytes: int | None = None
    """The part of the overhead that is the catalogue's CUDA context. None where the config gives the overhead."""

    @property
    def uncertain_bytes(self) -> int:
        """How far above `overhead_bytes` the high ends of its estimates lie."""
        return sum(guess.most_bytes or 0 for guess in self.guesses)

    @property
    def least_capacity_bytes(self) -> int:
        """What a memory fraction is a share of, if ECC is on."""
        return self.capacity_bytes - self.ecc_bytes

    def has(self, fields: Mapping[str, object]) -> bool:
        """Whether each of the named fields has the given value."""
        return all(getattr(self, name) == value for name, value in fields.items())
