"""A cheap figure for every batch of a run: its allocated peak, with no allocator."""

from dataclasses import dataclass

import numpy as np

from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.analysis.schedule.batch_table import BatchTable
from oomcheck.analysis.schedule.trace_coverage import Coverage
from oomcheck.trace.evaluate import Columns
from oomcheck.trace.symbols import KEPT_ROWS, dims_of, kept_length


@dataclass(frozen=True, eq=False)
class BatchPeaks:
    """The estimated peaks of a run's batches, without the workspaces that cuDNN can do without."""

    training: np.ndarray
    """The training peak at each of the table's shapes."""
    evaluation: np.ndarray
    """The peak of each batch of the evaluation, followed by those of its worst possible batches."""
    kept: Columns
    """The rows and lengths that the evaluation has kept by each batch in `evaluation`."""


def estimate_peaks(batch_table: BatchTable, coverage: Coverage, scratch: Scratch) -> BatchPeaks:
    training = coverage.compute(lambda traced, shapes: traced.peaks_over(shapes, scratch, elastic=False))
    if batch_table.evaluation is None:
        return BatchPeaks(training, np.zeros(0), {})
    rows = np.concatenate([batch_table.evaluation.rows, batch_table.evaluation.worst_rows])
    sizes = batch_table.shapes["batch"][batch_table.evaluation.rows]
    kept = {
        kept_length(name): np.maximum.accumulate(coverage.shapes[name][rows]) for name in dims_of(batch_table.shapes)
    }
    kept[KEPT_ROWS] = np.append(np.cumsum(sizes), np.full(len(batch_table.evaluation.worst_rows), sizes.sum()))
    evaluation = coverage.part(rows, kept).compute(
        lambda traced, shapes: (
            traced.peaks_over(shapes, scratch, elastic=False, evaluation=True) - traced.resting_over(shapes, scratch)
        )
    )
    heaviest = batch_table.training.rows[[training[batch_table.training.rows].argmax()]]
    resting = coverage.part(heaviest, {}).compute(lambda traced, shapes: traced.resting_over(shapes, scratch))
    return BatchPeaks(training, evaluation + resting, kept)
