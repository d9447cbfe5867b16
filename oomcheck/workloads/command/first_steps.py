"""The start of a script's run, which is what `verify` can afford to run for real."""

from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from oomcheck.analysis.schedule.script_run import ScriptRun
from oomcheck.trace.script import RehearsedStep, Skip
from oomcheck.workloads.command.workload import CommandWorkload

_UPDATES = 4


class FirstSteps(CommandWorkload):
    """A script's first few updates, with the run's own batches in their order."""

    @cached_property
    def _entries(self) -> list[RehearsedStep]:
        own = takewhile(lambda each: not isinstance(each, Skip) and not each.is_worst, self.script.timeline)
        entries = [each for each in own if isinstance(each, RehearsedStep)]
        trained = [at for at, each in enumerate(entries) if self._steps[each.step].trains]
        updates = [at for at in trained if self._steps[entries[at].step].updates]
        return entries[: (updates[:_UPDATES] or trained)[-1] + 1]

    @property
    def backward_passes(self) -> int:
        return sum(self.script.steps[entry.step].backward_passes for entry in self._entries)

    @cached_property
    def run(self) -> ScriptRun:
        own = [
            each._replace(shapes={name: column[: each.listed] for name, column in each.shapes.items()})
            for each in self.script.surveys
        ]
        steps = self._entries[-1].position + 1
        script = replace(self.script, timeline=list(self._entries), surveys=own, leaks=[])
        return ScriptRun(
            replace(script, training_steps=steps, endless=False), self._steps, {}, self.scratch(), self.rooms
        )
