"""What the analysis needs to know of a run, whoever wrote its loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.replay.sequence import RunPosition, StepSequence
from oomcheck.analysis.schedule.planner import plan
from oomcheck.analysis.schedule.timeline import Timeline
from oomcheck.trace.script import LeakSite


class ScheduledRun(ABC):
    """The steps of a run. Figures in bytes are estimates that take no replay, and so leave fragmentation out."""

    traces: Sequence[EstimatedTrace]
    steps: int
    """Training steps on one rank, over all epochs."""
    endless: bool
    """Whether nothing says when the run ends."""
    rooms: Sequence[int]
    """What the job may take of its card, without the margin and with it."""
    leaks: Sequence[LeakSite] = ()
    """What leaves memory behind, largest first."""

    @property
    @abstractmethod
    def timelines(self) -> list[Timeline]:
        """The run on each rank that is worth a replay."""

    @cached_property
    def sequences(self) -> list[StepSequence]:
        return [plan(timeline, self.rooms) for timeline in self.timelines]

    @property
    @abstractmethod
    def other_orders(self) -> StepSequence | None:
        """A short run that meets, at its start, the worst batches that another order of the data could make."""

    @abstractmethod
    def locate(self, where: RunPosition) -> tuple[int | None, int | None]:
        """The epoch, and the step within it."""

    def sample_ids(self, where: RunPosition) -> list[str]:
        return []

    @property
    @abstractmethod
    def highest_peak(self) -> float:
        """The highest allocated peak of any batch, with all that the run leaks."""

    @property
    def growth_per_update(self) -> float:
        return 0

    def leaked_and_peak(self, where: RunPosition) -> tuple[float, float]:
        """What the steps before a training step left behind, and that step's peak without it."""
        return 0, self.highest_peak

    def assumptions(self, reported: StepSequence) -> Iterator[str]:
        """Sentences on how the batches were formed, and on what was left out of the replay."""
        if not reported.whole_training:
            yield (
                f"Every batch was checked against the capacity, but the allocator replayed {reported.training_steps:,} "
                f"of the {self.steps:,} steps: the first ones, those that set a new record, the heaviest, those before "
                "the first that passes the card, and others evenly spaced. Fragmentation in between is not seen."
            )
        if not reported.whole_evaluation:
            yield (
                "Every evaluation batch was checked against the capacity, but only the first, the heaviest and some "
                "others were replayed."
            )
