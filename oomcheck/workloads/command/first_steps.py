"""The start of a script's run, which is what `verify` can afford to run for real."""

from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from oomcheck.analysis.schedule.script_run import ScriptRun, Table
from oomcheck.trace.evaluate import take
from oomcheck.trace.script import Entry, Skip
from oomcheck.workloads.command.workload import CommandWorkload

_UPDATES = 4


class FirstSteps(CommandWorkload):
    """Its first few updates, with the run's own batches in their order."""

    @cached_property
    def _entries(self) -> list[Entry]:
        own = takewhile(lambda each: not isinstance(each, Skip) and not each.is_worst, self.script.timeline)
        entries = [each for each in own if isinstance(each, Entry)]
        trained = [at for at, each in enumerate(entries) if self._steps[each.step].trains]
        updates = [at for at in trained if self._steps[entries[at].step].updates]
        return entries[: (updates[:_UPDATES] or trained)[-1] + 1]

    @property
    def backward_passes(self) -> int:
        return sum(self.script.steps[entry.step].backward_passes for entry in self._entries)

    @cached_property
    def run(self) -> ScriptRun:
        own = [Table(take(shapes, slice(listed)), listed) for shapes, listed in self._surveyed]
        steps = self._entries[-1].position + 1
        script = replace(self.script, timeline=list(self._entries), training_steps=steps, endless=False)
        return ScriptRun(script, self._steps, [], own, {}, self.scratch(), self.rooms)
