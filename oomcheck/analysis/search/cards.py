"""Searches the catalogue for cards that a job fits."""

from oomcheck.analysis.case import Case
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.result import SmallestCard


def smallest_card(case: Case[AnyWorkload]) -> SmallestCard | None:
    """For a job that fits: the smallest card on which the same kernels would, if that is smaller than its own."""
    if any(traced.trace.card for traced in case.run.traces):  # on another card it would be another job
        return None
    for gpu in case.workload.cards_with_room(least_gain=0):
        if gpu.capacity_bytes > case.gpu.capacity_bytes * 0.95:
            break
        if case.survives(gpu):
            return SmallestCard(gpu.key, gpu.name, gpu.capacity_bytes)
    return None
