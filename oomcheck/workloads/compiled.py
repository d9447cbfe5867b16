"""The largest safe batch of a compiled job, for which every batch size costs a compile of its own."""

from collections.abc import Callable

from oomcheck.analysis.case import Case
from oomcheck.analysis.replay.size_slots import Lean
from oomcheck.analysis.search.boundary import find_boundary
from oomcheck.analysis.search.limits import Search, largest_batch
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.errors import InputError, TraceError

_CLOSE = 0.05
"""A size that fits is the answer if the limit seems to be within this share of it. Looking costs another compile."""


def is_compiled(case: Case[AnyWorkload]) -> bool:
    return any(traced.trace.compiled for traced in case.run.traces)


def largest_compiled_batch(case: Case[AnyWorkload], for_any_size: Callable[[], AnyWorkload | None]) -> int | None:
    """The largest safe batch, or None if the job cannot be compiled for any size.

    It searches on the one trace that is compiled so, and confirms the answer with the job's own options.
    """
    workload = case.workload
    try:
        if (scout := for_any_size()) is None or case.instead(scout).doubts != case.doubts:
            return None
        aim = largest_batch(case.instead(scout))
    except (InputError, TraceError):
        return None
    search = Search(case, workload.batch_size, workload.with_batch_size)
    estimate, highest = (
        Search(case.instead(scout), scout.batch_size, scout.with_batch_size).estimate,
        workload.largest_batch_size,
    )

    def limit_from(size: int) -> int:
        """Where the limit lies if the job fragments its memory as it does at this size, at which it fits."""
        most = estimate(size) * search.room / _least_room(search.case_at(size), search.room)
        return find_boundary(lambda other: estimate(other) <= most, estimate, most, size, highest, cheap_from=2)

    good, bad = (workload.batch_size, highest + 1) if search.survives(workload.batch_size) else (0, workload.batch_size)
    most = bad - 1
    while most > good * (1 + _CLOSE):
        size = min(max(aim, good + 1), most)
        if search.survives(size):
            good, most = size, min(limit_from(size), bad - 1)
        else:
            bad, most = size, size - 1
        # Fragmentation is erratic, so a size halfway is likelier to settle it than the limit that is expected.
        aim = (good + most + 1) // 2 if good >= most * (1 - 4 * _CLOSE) else int(most * (1 - _CLOSE))
    return good


def _least_room(case: Case[AnyWorkload], enough: int) -> int:
    """About the smallest room in which the case passes, given one that is `enough`."""
    too_little = int(case.workload.estimate())
    while enough - too_little > enough * _CLOSE / 20:
        middle = (too_little + enough) // 2
        too_little, enough = (too_little, middle) if case.passes(middle, [Lean.EXPECTED]) else (middle, enough)
    return enough
