"""What a pass learns of the job's other ranks."""

from dataclasses import dataclass, field


@dataclass
class Siblings:
    """The other ranks on the same machine."""

    count: int = 0
    """How many other ranks run on this machine."""
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables of the second rank, if a framework starts the script again for it."""
    first_visible: str = ""
    """The first card in `CUDA_VISIBLE_DEVICES` at the end of the pass, since a script may give each rank its own."""
    spawned_at: int = 0
    """How many of the recorder's events are those of the parent that spawned the ranks."""
    parent_line: str = ""
    """The code by which that parent got a context on the first card, if it did."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The checkpoints that rank 0 saved and loaded again. They are gone when another rank's pass starts."""
    unmapped_loads: dict[str, int] = field(default_factory=dict)
    """For each line that loads with no `map_location`, the bytes that return to the cards which wrote them."""
    loads_late: bool = False
    """Whether a checkpoint is loaded onto a card once training has begun."""
    singled_out: dict[str, int] = field(default_factory=dict)
    """Each rank that a test may treat otherwise than the first, by that test."""
    peak: int = 0
    """The most bytes that the traced rank's tensors have taken."""


@dataclass
class Ranks:
    own: int = 0
    count: int = 1
    """The size of the traced rank's process group."""
    launched: int = 1
    """How many ranks the job's launcher starts."""
    groups: dict[str, bool] = field(default_factory=dict)
    """For each process group that is known, by its name: whether NCCL has a communicator for it."""
    peers: set[int] = field(default_factory=set)
    """The ranks that this one shares a pipeline with, sends to or receives from."""
    siblings: Siblings = field(default_factory=Siblings)
