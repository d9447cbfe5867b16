"""What the analysis needs to know of a run, whoever wrote its loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.replay.sequence import RunPosition, StepSequence
from oomcheck.trace.script import Leak


class ScheduledRun(ABC):
    """Figures in bytes are estimates that take no replay, and so leave fragmentation out."""

    traces: Sequence[EstimatedTrace]
    steps: int
    """Training steps on one rank, over all epochs."""
    endless: bool
    """Whether nothing says when the run ends."""

    leaks: Sequence[Leak] = ()
    """What leaves memory behind, largest first."""

    @property
    @abstractmethod
    def sequences(self) -> list[StepSequence]:
        """The run on each rank that is worth a replay."""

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

    @abstractmethod
    def assumptions(self, reported: StepSequence) -> Iterator[str]:
        """Sentences on how the batches were formed, and on what was left out of the replay."""
