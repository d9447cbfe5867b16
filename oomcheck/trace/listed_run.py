"""The batches of a config's run, for a job that has to be rehearsed."""

from typing import NamedTuple


class ListedRun(NamedTuple):
    """One rank's batches, as rows of a table of shapes."""

    shapes: dict[str, list[int]]
    """A column for each symbol."""
    epochs: list[list[int]]
    """The rows of each. A run with more `steps` than these goes round them again."""
    steps: int
    worst: list[int]
    """The heaviest that another order or another rank could get."""
    evaluation: list[int]
    worst_of_evaluation: list[int]
    accumulation: int
    evaluate_every: int | None
    """In training steps. None is after each epoch."""
    endless: bool
    """Whether nothing says when the run ends, so that `steps` is only how far it is followed."""
