"""The start of a script's run, which is what `verify` can afford to run for real."""

from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from oomcheck.analysis.schedule.script_run import ScriptRun
from oomcheck.trace.script import Skip
from oomcheck.workloads.command.workload import CommandWorkload


class FirstSteps(CommandWorkload):
    """Up to the last training step before any is skipped, with the run's own batches in their order."""

    @cached_property
    def _entries(self) -> list[int | Skip]:
        timeline, steps = self.script.timeline, self._steps

        def trains(entry: int | Skip) -> bool:
            if isinstance(entry, int):
                return steps[entry].trains
            return any(trains(timeline[at]) for at in entry.entries)

        entries = list(takewhile(lambda entry: isinstance(entry, int) or not trains(entry), timeline))
        return entries[: max(at for at, entry in enumerate(entries) if trains(entry)) + 1]

    @property
    def backward_passes(self) -> int:
        return sum(self.script.steps[entry].backward_passes for entry in self._entries if isinstance(entry, int))

    @cached_property
    def run(self) -> ScriptRun:
        shapes, listed = self._tables
        own = [
            {name: rows[:count] for name, rows in table.items()} for table, count in zip(shapes, listed, strict=True)
        ]
        script = replace(self.script, timeline=self._entries, recurring={}, endless=False)
        return ScriptRun(script, self._steps, own, listed, self.scratch(), self.rooms)
