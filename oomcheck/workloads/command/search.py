"""The largest safe batch of a command that takes `{batch_size}`, and the longest safe sample of any script."""

import contextlib
import math

from oomcheck.analysis.search.boundary import find_boundary
from oomcheck.analysis.search.limits import Search, largest_batch
from oomcheck.errors import TraceError
from oomcheck.result import SafeLength
from oomcheck.workloads.command.workload import CommandCase, CommandWorkload
from oomcheck.workloads.compiled import is_compiled, largest_compiled_batch

_BRIEF_STEPS = 64
_SAME_PEAK = 0.002


def _in_brief(case: CommandCase) -> CommandWorkload:
    """The script with few steps rehearsed, if that shows the same as the whole rehearsal did at its own batch size."""
    whole = case.workload
    if whole.loop.steps_rehearsed <= 8 * _BRIEF_STEPS or whole.settings.rehearse:
        return whole
    with contextlib.suppress(TraceError):
        brief = whole.changed(None, rehearse=_BRIEF_STEPS)
        is_same = math.isclose(brief.estimate(), whole.estimate(), rel_tol=_SAME_PEAK)
        if is_same and case.instead(brief).doubts == case.doubts:
            return brief
    return whole


def _for_any_size(workload: CommandWorkload) -> CommandWorkload | None:
    if not workload.script.surveys:  # only a loader's batches have symbolic sizes
        return None
    scout = CommandWorkload(workload.study, workload.settings.model_copy(update={"compile_any_size": True}))
    scout.learn_ranks()
    return scout.resizable() if scout.is_resizable else None


def largest_batch_by_running(case: CommandCase) -> int:
    """Runs the script again at each size that it tries. The trace's symbols aim it, or a line through two runs."""
    workload = case.workload
    if is_compiled(case) and (found := largest_compiled_batch(case, lambda: _for_any_size(workload))) is not None:
        return found
    search = Search(case, workload.batch_size, _in_brief(case).with_batch_size)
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


def longest_length(case: CommandCase) -> SafeLength | None:
    """None unless the samples' lengths are known."""
    if (samples := case.workload.training_samples) is None:
        return None
    dim, lengths, counts, _ = samples
    search = Search(case, len(lengths), lambda count: case.workload.without_longer(dim, lengths[count - 1]))
    count = search.boundary(len(lengths))
    above = sum(counts[count:])
    return SafeLength(dim, lengths[count - 1] if count else 0, above, above / sum(counts), lengths[-1])
