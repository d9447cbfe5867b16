"""What a trace holds of a script's own loop: the steps that were traced, those that were skipped, and its loaders."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from oomcheck.trace.schedule import When

NONE = -1
"""For an index that does not apply."""


class Survey(NamedTuple):
    """The shapes of the batches of one epoch of a loader."""

    shapes: dict[str, list[int]]
    """A column for each symbol. The epoch's own rows come first, then the worst that another order could make."""
    listed: int
    """How many rows are the epoch's own. A longer epoch goes round them again."""


class ScriptStep(NamedTuple):
    """More about the step of the trace's schedule that has the same index."""

    guards: list[int]
    example: dict[str, int]
    """The shape of the batch that it was traced with, which need not be the one that the run has there."""
    survey: int
    batch: int
    """Its place in the loader's epoch, from 0."""
    group: int
    """Steps of one group do the same work, so that one can stand in for another at the shapes where it holds."""
    is_template: bool
    """Whether it is of a cycle that was seen to repeat itself. It is then the first choice in its group."""
    exact: bool
    """Whether its sizes hold for its own batch alone, even as an estimate."""
    reads_content: bool
    """Whether some size follows the values in the batch, such as the number of labelled tokens."""
    peak: int
    """The bytes of all the tensors at its peak, as it was traced."""
    traced_before: int
    """The number of traced steps of its kind before it."""
    skipped_before: int
    """The value of the symbol for skipped steps."""
    releases: list[str]
    """Survivors that pile up, and of which it frees the last. It then frees those of skipped steps too."""
    backward_passes: int = 0


class Skip(NamedTuple):
    """Repeats of some entries of the timeline, which were not traced."""

    entries: list[int]
    """Indices into the timeline."""
    times: int
    """0 for a loop with no end."""
    whole_epochs: bool
    survey: int
    """The loader whose batches go on from one repeat to the next. Whole epochs have none."""
    first_batch: int
    batches: int
    """For each repeat."""
    leak: int
    """The bytes that each repeat leaves behind."""
    growth_steps: int
    """What each repeat adds to the symbol for skipped steps."""
    traced_before: int
    skipped_before: int


@dataclass(frozen=True)
class ScriptTrace:
    steps: list[ScriptStep]
    timeline: list[int | Skip]
    """The run in order. A number is the index of a step. The set-up comes first."""
    surveys: list[Survey]
    recurring: dict[int, When]
    """By index into the timeline: steps that come again at these positions, counted in training steps."""
    endless: bool
    ranks: int
    loop: dict[str, Any] = field(default_factory=dict)
    """The fields of the result's `loop`."""

    def to_plain(self) -> dict[str, Any]:
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        return {**plain, "recurring": list(self.recurring.items())}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "ScriptTrace":
        return cls(
            steps=[ScriptStep(*row) for row in plain["steps"]],
            timeline=[entry if isinstance(entry, int) else Skip(*entry) for entry in plain["timeline"]],
            surveys=[Survey(*row) for row in plain["surveys"]],
            recurring={entry: When(*when) for entry, when in plain["recurring"]},
            endless=plain["endless"],
            ranks=plain["ranks"],
            loop=plain["loop"],
        )
