"""Which of a trace's programs runs when."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oomcheck.trace.labels import Label

HORIZON = 1_000_000
"""The most steps that a run without data is followed for."""


class StepKind(Label):
    SETUP = "setup"
    FIRST = "first"
    """A training batch that starts to accumulate gradients."""
    MIDDLE = "middle"
    """One that adds to them."""
    UPDATE = "update"
    """One that ends with the optimizer's step. Without accumulation, every batch is one."""
    FIRST_EVALUATION = "first evaluation"
    NEXT_EVALUATION = "next evaluation"
    END_OF_EVALUATION = "end of evaluation"
    """Frees what the batches of an evaluation kept."""


TRAINING_KINDS = (StepKind.FIRST, StepKind.MIDDLE, StepKind.UPDATE)


def training_kind(*, fresh: bool, update: bool) -> StepKind:
    """The kind of a training batch. `fresh` says that no batch has run since the last update."""
    return StepKind.UPDATE if update else StepKind.FIRST if fresh else StepKind.MIDDLE


class ScheduledStep(NamedTuple):
    """An entry of a schedule. Time is the number of updates that are done."""

    kind: StepKind
    program: int
    """An index into the trace's programs."""
    start: int = 0
    """The time from which it runs."""

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "ScheduledStep":
        kind, program, start = plain
        return cls(StepKind(kind), program, start)


def step_at(schedule: Sequence[ScheduledStep], kind: StepKind, time: int = 0) -> ScheduledStep:
    """The step of this kind that runs at this time. Of several, the last one listed wins."""
    return next(step for step in reversed(schedule) if step.kind is kind and step.start <= time)


class NewLength(Label):
    """Which lengths make a model build a tensor that it then keeps."""

    LONGER = "longer"
    """Those above all so far, as for a table of positions."""
    UNSEEN = "unseen"
    """Those that it has not met, as for a cache of masks."""
    CHANGED = "changed"
    """Those that differ from the last batch's."""


class Renewal(NamedTuple):
    """The steps that run in place of the usual ones at a new length. Their time is the number of those so far."""

    at: NewLength
    schedule: list[ScheduledStep]

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Renewal":
        return cls(NewLength(plain[0]), [ScheduledStep.from_plain(step) for step in plain[1]])
