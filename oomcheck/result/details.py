"""The parts of a result that only `explain`, the picture and the snapshot need."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oomcheck.result import Buffer


@dataclass(frozen=True)
class ModuleMemory:
    """A module's share of the allocated peak, with that of the modules below it."""

    name: str
    """The last part of `path`; "" for the root."""
    path: str
    bytes: int
    breakdown: dict[str, int]
    """By category, without those that are 0."""
    children: list["ModuleMemory"]
    """Largest first."""
    parameters: int = 0
    """How many it has, with those of the modules below it. Under sharding, those of all ranks together."""


@dataclass(frozen=True)
class Term:
    bytes: float
    factors: list[str]
    """Symbols that multiply it, with repeats for powers. Empty for the constant."""


@dataclass(frozen=True)
class Formula:
    """The allocated peak as a polynomial in the batch size and the dims."""

    terms: list[Term]
    ranges: dict[str, tuple[int, int]]
    """For each symbol, the values between which it holds while the others stay as in `at`."""
    at: dict[str, int]
    tolerance: float
    """The share of the peak by which it may be off within `ranges`."""
    text: str
    """Such as `1.9 GiB + 412 KiB × batch × frames`."""


@dataclass(frozen=True)
class RunPoint:
    """A replayed step, or in a long run the highest of several neighbours."""

    index: int
    """Training steps since the start, this one included; 0 is the set-up."""
    epoch: int
    step: int
    allocated_bytes: int
    reserved_bytes: int
    evaluation: bool
    releases: int = 0
    """How often the allocator had by then given its cache back, to make room."""


@dataclass(frozen=True)
class StepTimeline:
    """The worst step over time. The lists are of one length, and one of their points is the peak."""

    events: list[int]
    """The number of allocations and frees so far."""
    phases: list[str]
    categories: dict[str, list[int]]


@dataclass(frozen=True)
class Histogram:
    dim: str
    edges: list[int]
    """One more than `counts`. A bin holds the lengths from its lower edge up to, but without, its upper one."""
    counts: list[int]
    unit: str = "sample"
    """What is counted. Of a script, only each `batch` is known."""


@dataclass(frozen=True)
class Details:
    module_tree: ModuleMemory
    largest_tensors: list["Buffer"]
    """Alive at the peak, by `bytes` times `count`."""
    formula: Formula | None
    """None when the peak is in the set-up."""
    run_timeline: list[RunPoint]
    """After `oom`, on a card without limit."""
    step_timeline: StepTimeline
    histograms: list[Histogram]
    """One for each dim that varies."""
    snapshot: dict[str, Any]
    """The worst step in the layout of `torch.cuda.memory._snapshot()`. Pickled, PyTorch's memory viewer opens it."""
    card_timeline: list[RunPoint] = field(default_factory=list)
    """The run on the real card. After `oom`, its last point is the moment of the failure."""
