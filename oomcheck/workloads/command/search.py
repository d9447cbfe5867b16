"""The largest safe batch of a command that takes `{batch_size}`. Each size that is tried runs the script again."""

import math

from oomcheck.analysis.search.boundary import find_boundary
from oomcheck.analysis.search.limits import Search, largest_batch
from oomcheck.workloads.command.workload import CommandCase, CommandWorkload
from oomcheck.workloads.compiled import is_compiled, largest_compiled_batch


def _for_any_size(workload: CommandWorkload) -> CommandWorkload | None:
    if not workload.script.surveys:  # only a loader's batches have symbolic sizes
        return None
    scout = CommandWorkload(workload.study, workload.settings.model_copy(update={"compile_any_size": True}))
    scout.learn_ranks()
    return scout.resizable() if scout.is_resizable else None


def largest_batch_by_running(case: CommandCase) -> int:
    """The trace's symbols aim the search where they can. Otherwise a straight line through two runs does."""
    workload = case.workload
    if is_compiled(case) and (found := largest_compiled_batch(case, lambda: _for_any_size(workload))) is not None:
        return found
    search = Search(case, workload.batch_size, workload.with_batch_size)
    if workload.is_resizable:
        aim = max(largest_batch(case.instead(workload.resizable())), 1)
    else:
        own = workload.batch_size
        other = 2 * own if search.estimate(own) < search.room else max(own // 2, 1)
        slope = (search.estimate(other) - search.estimate(own)) / (other - own) if other != own else 0
        aim = own + int((search.room - search.estimate(own)) / slope) if 0 < slope < math.inf else own
    aim = min(max(aim, 1), workload.largest_batch_size)
    # A line that meets the room at the aim makes the search start there, and widen by itself.
    size = find_boundary(
        search.passes,
        lambda size: search.room * (size / (aim + 0.5)),
        search.room,
        workload.batch_size,
        workload.largest_batch_size,
    )
    while size and not search.survives(size):
        size -= 1
    return size
