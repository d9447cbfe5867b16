"""The largest safe batch of a script that has to be run at each size, and the longest safe sample of any script."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from oomcheck.analysis.search.limits import Search, largest_batch
from oomcheck.errors import InputError, TraceError
from oomcheck.result import SafeLength
from oomcheck.workloads.command.knobs.knob import Knob
from oomcheck.workloads.command.knobs.panel import Turns
from oomcheck.workloads.command.levers import Levers
from oomcheck.workloads.command.workload import CommandCase, CommandWorkload
from oomcheck.workloads.compiled import is_compiled, largest_compiled_batch

_BRIEF_STEPS = 64
_SAME_PEAK = 0.002


def scaled(knob: Knob, own: int, wanted: int) -> int:
    """The value that a knob needs for a figure to go from `own` to `wanted`.

    The knob may hold a multiple of that figure, as a total over the ranks is.
    """
    assert isinstance(knob.value, int)
    return max(knob.value * wanted // own, 1)


class BatchKnob:
    """How a script is run at another batch size: through `{batch_size}`, or through a knob that a pass bears out."""

    def __init__(self, job: CommandWorkload, levers: Levers) -> None:
        self._job, self._panel = job, levers.panel
        is_marked = job.settings.command_takes_batch_size
        packed = [] if is_marked else levers.packed_batch()
        self._knobs = [] if is_marked else packed or levers.batch()
        self._is_confirmed = False
        self.own_size = scaled(packed[0], 1, 1) if packed else job.traced_batch_size
        """What the script calls its batch size. One that packs its samples may put them all into a single row."""

    def size_of(self, job: CommandWorkload) -> int:
        """What the script would call the batch size of this changed job."""
        if self.own_size == self._job.traced_batch_size:
            return job.batch_size
        return round(self.own_size * job.longest / self._job.longest)

    def ways_to(self, size: int) -> Iterator[tuple[dict[str, Any], Turns]]:
        """Keys and turns that may give this size."""
        if self._job.settings.command_takes_batch_size:
            yield {"batch_size": size}, {}
        for knob in list(self._knobs):
            yield {}, {knob: scaled(knob, self.own_size, size)}

    def confirms(self, turns: Turns, changed: CommandWorkload, size: int) -> bool:
        """Whether the changed job has this batch size and the same weights. If not, its knob is dropped for good."""
        weights = [each.describe(0).parameters for each in (self._job, changed)]
        works = not turns or (self.size_of(changed) == size and weights[0] == weights[1])
        if turns and not self._is_confirmed:
            self._knobs = list(turns) if works else [knob for knob in self._knobs if knob not in turns]
            self._is_confirmed = works
        return works

    def run_at(self, job: CommandWorkload, size: int) -> CommandWorkload:
        """The job at this batch size. Raises InputError if no knob gives it, or TraceError if the script fails."""
        for keys, turns in self.ways_to(size):
            try:
                changed = job.changed(None, **keys, **self._panel.keys_for(turns))
                if self.confirms(turns, changed, size):
                    return changed
            except TraceError:
                if self._is_confirmed:
                    raise
        raise InputError(f"no setting of the script gives batch size {size}")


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
    """The script compiled for any batch size, or None if its trace cannot be resized even so."""
    if not workload.script.surveys:  # only a loader's batches have symbolic sizes
        return None
    scout = CommandWorkload(workload.study, workload.settings.model_copy(update={"compile_any_size": True}))
    scout.learn_ranks()
    return scout.resizable() if scout.is_resizable else None


def largest_batch_by_running(case: CommandCase, knob: BatchKnob) -> int | None:
    """The largest safe batch, found by running the script at each size that is tried. None if no knob sets the size.

    The trace's symbols aim the search, or a line through two runs.
    """
    workload, own = case.workload, knob.size_of(case.workload)
    if own == 1 and not case.keeps_margin():
        return 0
    takes_size = workload.settings.command_takes_batch_size
    if (
        takes_size
        and is_compiled(case)
        and (found := largest_compiled_batch(case, lambda: _for_any_size(workload))) is not None
    ):
        return found
    if not any(knob.ways_to(own)):
        return None
    highest = workload.largest_batch_size * own // workload.batch_size
    search = Search(case, own, functools.partial(knob.run_at, _in_brief(case)))
    if workload.is_resizable:
        aim = max(largest_batch(case.instead(workload.resizable())), 1)
    else:
        other = min(2 * own, highest) if search.estimate(own) < search.room else max(own // 2, 1)
        slope = (search.estimate(other) - search.estimate(own)) / (other - own) if other != own else 0
        if not (takes_size or math.isfinite(slope)):
            return None
        aim = own + int((search.room - search.estimate(own)) / slope) if 0 < slope < math.inf else own
    return search.boundary(highest, aim=min(max(aim, 1), highest))


def longest_length(case: CommandCase) -> SafeLength | None:
    """The longest sample length at which the run fits, or None unless the samples' lengths are known."""
    if (samples := case.workload.training_samples) is None:
        return None
    dim, lengths, counts, _ = samples
    search = Search(case, len(lengths), lambda count: case.workload.without_longer(dim, lengths[count - 1]))
    count = search.boundary(len(lengths))
    above = sum(counts[count:])
    return SafeLength(dim, lengths[count - 1] if count else 0, above, above / sum(counts), lengths[-1])
