"""What a trace holds of a script's own loop: its kinds of step, the order in which they ran, and its loaders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

NONE = -1
"""For an index that does not apply."""


class SampleFacts(NamedTuple):
    dim: str
    """The dim of a batch that is its longest sample's length, or "" if none is."""
    lengths: list[int]
    """Each that occurs, in order."""
    counts: list[int]
    names: list[tuple[int, list[str]]]
    """The longest samples of the larger batches, by place. The place after the last stands for the worst possible."""


class Survey(NamedTuple):
    """The shapes of the batches of one epoch of a loader."""

    shapes: dict[str, list[int]]
    """A column for each dim. The epoch's own rows come first, then the worst that another order could make."""
    listed: int
    """How many rows are the epoch's own. A longer epoch goes round them again."""
    samples: SampleFacts | None
    totals: list[str]
    """The dims that add up over a batch's samples. The others are those of its longest."""


class ScriptStep(NamedTuple):
    """More about the program of the trace that has the same index."""

    guards: list[int]
    shapes: dict[str, list[int]]
    """A column for each of its symbols, with a row for each shape at which it ran."""
    is_exact: bool
    """Whether its sizes hold at those shapes alone, even as an estimate."""
    takes_batch: bool
    """Whether its models were given the batch size as a symbol, and no size may follow the batch's values."""
    rise: int
    """How far its peak lies above its start at the first shape, in bytes."""
    change: int
    """A hash of the tensors that it adds and takes away. Steps whose hashes add up to 0 leave the same ones."""
    backward_passes: int
    with_gradients: bool
    """Whether its first model was called with gradients on."""
    short_loops: list[tuple[int, int]]
    """The node of the true count of each loop over time that was ended early, with the rounds that it ran."""


class RehearsedStep(NamedTuple):
    """A step that was rehearsed."""

    step: int
    row: int
    survey: int
    batch: int
    """Its place in the loader's epoch, from 0."""
    position: int
    """The training steps before it."""
    epoch: int
    held: int
    """The bytes that are alive at its start."""
    piled: int
    """The part of those that earlier steps have piled up."""
    is_worst: bool
    """Whether its batch was the worst that another order could make, and none of the run's own."""


class Skip(NamedTuple):
    """Repeats of the latest entries, which were not run."""

    entries: int
    times: int
    position: int
    survey: int
    """The loader whose batches go on from one repeat to the next. Whole epochs have none."""
    first_batch: int
    batches: int
    """For each repeat."""
    piled: int
    """The bytes that each repeat leaves for good, if all leave the same. The last entry holds them as ballast."""


class LeakSite(NamedTuple):
    """Memory that keeps growing."""

    line: str
    module: str


class Flag(NamedTuple):
    """A flag that the script's parser declares, with the value that it got."""

    option: str
    spellings: Sequence[str]
    value: int | bool | str | None
    is_switch: bool
    """Whether it takes no value."""


class Sources(NamedTuple):
    """Where the script's settings may come from."""

    program: str = ""
    """The name of its main file."""
    flags: Sequence[Flag] = ()
    files: Sequence[str] = ()
    """The user's code and settings that it read, in that order of time."""


@dataclass(frozen=True)
class ScriptTrace:
    steps: list[ScriptStep]
    timeline: list[RehearsedStep | Skip]
    """The run in order. The set-up comes first."""
    surveys: list[Survey]
    training_steps: int
    endless: bool
    ranks: int
    leaks: list[LeakSite] = field(default_factory=list)
    """Largest first."""
    loop: dict[str, Any] = field(default_factory=dict)
    """The fields of the result's `loop`."""
    sources: Sources = field(default_factory=Sources)
    host_bytes: int = 0
    """The least that the job's tensors take on one machine, over all its ranks."""
    host_line: str = ""
    """The code that brings them to that."""

    def to_plain(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "ScriptTrace":
        program, flags, files = plain["sources"]
        rows = {
            "sources": Sources(program, [Flag(*row) for row in flags], files),
            "leaks": [LeakSite(*row) for row in plain["leaks"]],
            "steps": [ScriptStep(*row) for row in plain["steps"]],
            "timeline": [
                RehearsedStep(*row) if len(row) == len(RehearsedStep._fields) else Skip(*row)
                for row in plain["timeline"]
            ],
            "surveys": [
                Survey(shapes, listed, each and SampleFacts(*each), totals)
                for shapes, listed, each, totals in plain["surveys"]
            ],
        }
        return cls(**{**plain, **rows})
