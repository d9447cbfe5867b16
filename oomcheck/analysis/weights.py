"""A cheap figure for every batch of a plan: its allocated peak, with no allocator, and what it leaks."""

from dataclasses import dataclass

import numpy as np

from oomcheck.analysis.coverage import Coverage
from oomcheck.analysis.expressions import Columns, dims_of
from oomcheck.analysis.plan import Plan
from oomcheck.analysis.sizes import Scratch


@dataclass(frozen=True, eq=False)
class Weights:
    """Workspaces that cuDNN can do without are left out."""

    training: np.ndarray
    """For each of the plan's shapes."""
    growth: np.ndarray
    evaluation: np.ndarray
    """For each batch of the evaluation, followed by each of its worst possible ones."""
    kept: Columns
    """What the evaluation has kept by each of those."""

    def of_run(self, rows: np.ndarray) -> np.ndarray:
        """For each of the steps with these shapes, with what the steps before it leaked."""
        growth = self.growth[rows]
        return self.training[rows] + np.cumsum(growth) - growth


def weigh(plan: Plan, coverage: Coverage, scratch: Scratch, accumulation: int) -> Weights:
    training = coverage.compute(lambda traced, shapes: traced.peaks_over(shapes, scratch, elastic=False))
    growth = coverage.compute(lambda traced, shapes: traced.growth_over(shapes, scratch, accumulation))
    if plan.evaluation is None:
        return Weights(training, growth, np.zeros(0), {})
    rows = np.concatenate([plan.evaluation.rows, plan.evaluation.worst_rows])
    sizes = plan.shapes["batch"][plan.evaluation.rows]
    kept = {f"kept.{name}": np.maximum.accumulate(coverage.shapes[name][rows]) for name in dims_of(plan.shapes)}
    kept["kept.rows"] = np.append(np.cumsum(sizes), np.full(len(plan.evaluation.worst_rows), sizes.sum()))
    evaluation = coverage.part(rows, kept).compute(
        lambda traced, shapes: (
            traced.peaks_over(shapes, scratch, elastic=False, evaluation=True) - traced.resting_over(shapes, scratch)
        )
    )
    heaviest = plan.training.rows[[training[plan.training.rows].argmax()]]
    resting = coverage.part(heaviest, {}).compute(lambda traced, shapes: traced.resting_over(shapes, scratch))
    return Weights(training, growth, evaluation + resting, kept)
