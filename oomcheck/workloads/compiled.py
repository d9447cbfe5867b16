"""The largest safe batch of a compiled job, for which every batch size costs a compile of its own."""

from collections.abc import Callable

from oomcheck.analysis.case import Case
from oomcheck.analysis.search.boundary import find_boundary
from oomcheck.analysis.search.limits import Search, largest_batch
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.errors import InputError, TraceError

_AGREEMENT = 0.01


def is_compiled(case: Case[AnyWorkload]) -> bool:
    return any(traced.trace.compiled for traced in case.run.traces)


def largest_compiled_batch(case: Case[AnyWorkload], for_any_size: Callable[[], AnyWorkload | None]) -> int | None:
    """Searches on one trace that is compiled for any size, and confirms the answer with the job's own options.

    None if there is no such trace.
    """
    workload = case.workload
    try:
        if (scout := for_any_size()) is None or case.instead(scout).doubts != case.doubts:
            return None
        aim = max(largest_batch(case.instead(scout)), 1)
        expected = scout.with_batch_size(aim).estimate()
    except (InputError, TraceError):
        return None
    search = Search(case, workload.batch_size, workload.with_batch_size)
    agrees = abs(search.estimate(aim) - expected) <= _AGREEMENT * expected
    if agrees and case.survives() == (aim >= workload.batch_size) and search.survives(aim):
        return aim
    scale = search.estimate(aim) / expected

    def estimate(size: int) -> float:
        return scale * scout.with_batch_size(size).estimate()

    size = find_boundary(search.passes, estimate, search.room, aim, workload.largest_batch_size, cheap_from=2)
    while size and not search.survives(size):
        size -= 1
    return size
