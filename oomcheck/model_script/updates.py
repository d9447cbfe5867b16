"""Runs a config's updates at one symbolic shape, until one leaves the job as it found it.

Our loop keeps nothing from step to step. So if the models' state and the tensors that are alive are the same after an
update as before it, every later update equals that one. The state is judged as it is for a hollow call.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from oomcheck.meta.recorder import made_in
from oomcheck.meta.state import Tracing
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.model_script.loop import ModelJob
from oomcheck.trace.format import Action
from oomcheck.trace.labels import Phase
from oomcheck.trace.schedule import TRAINING_KINDS, ScheduledStep, StepKind
from oomcheck.tracing import failures
from oomcheck.tracing.annotator import SymbolValues
from oomcheck.tracing.assemble import kind_of
from oomcheck.tracing.garbage import Garbage
from oomcheck.tracing.patches import random_draws
from oomcheck.tracing.patches.data_ptr import NativeCalls
from oomcheck.tracing.variables.model_state import ModelState

MODEL_PHASES = (Phase.INPUTS, Phase.FORWARD, Phase.LOSS)
_SPARE_UPDATES = 2


class Update(NamedTuple):
    steps: list[ScheduledStep]
    programs: range
    changed_state: bool


class Updates:
    def __init__(self, job: ModelJob, sizes: SymbolValues, tracing: Tracing) -> None:
        self.job, self.sizes, self.tracing = job, sizes, tracing
        self.done: list[Update] = []
        self._garbage = Garbage(tracing)
        self._state: object = None
        self._changes = 0

    def settle(self, least: int) -> bool:
        """Runs so many updates or a few more, and says whether the last one stands for all the rest."""
        for count in range(1, least + _SPARE_UPDATES + 1):
            self.run()
            if count >= least and self._is_steady():
                return True
        return False

    def run(self) -> None:
        self._changes = 0
        steps = [step._replace(start=len(self.done)) for step in self.batches(lambda: self.sizes)]
        self.done.append(Update(steps, range(steps[0].program, steps[-1].program + 1), self._changes > 0))

    def batches(self, next_sizes: Callable[[], SymbolValues]) -> list[ScheduledStep]:
        """Runs the batches of one update. A single batch stands for any number in the middle."""
        kinds = TRAINING_KINDS if self.job.training.gradient_accumulation > 1 else [StepKind.UPDATE]
        return [self._batch(kind, next_sizes()) for kind in kinds]

    def _batch(self, kind: StepKind, sizes: SymbolValues) -> ScheduledStep:
        step = ScheduledStep(kind, self.tracing.recorder.begin())
        random_draws.seed()
        self.job.step(sizes, update=kind is StepKind.UPDATE)
        self._garbage.collect(len(self.done), recurs=bool(self.done))
        if self.tracing.part(NativeCalls):
            raise failures.native_call(self.tracing.part(NativeCalls)[0])
        self._changes += self.has_changed_state()
        return step

    def has_changed_state(self) -> bool:
        """Whether anything that the job's own code can read is different since this was last asked."""
        before, self._state = self._state, ModelState(self.job.own_parts, "step").description
        return before != self._state

    def _is_steady(self) -> bool:
        """Whether the last update left the state and the live tensors as they were, and made no more than before."""
        before, last = self.done[-2:]
        middles = (range(step.program, step.program + 1) for step in last.steps if step.kind is StepKind.MIDDLE)
        return not (
            last.changed_state
            or self._changes_what_is_alive(last.programs)
            or any(self._changes_what_is_alive(each, MODEL_PHASES) for each in middles)
            or self._bytes_made(last.programs) > self._bytes_made(before.programs)
        )

    def _changes_what_is_alive(self, programs: range, phases: Sequence[Phase] = tuple(Phase)) -> bool:
        """Whether these programs leave more or fewer bytes of some kind of tensor than they found."""
        net = Counter[str]()
        for action, allocation in (event for index in programs for event in self.tracing.recorder.programs[index]):
            if action in (Action.ALLOCATE, Action.FREE) and allocation.phase in phases:
                is_made = action == Action.ALLOCATE
                if (allocation.freed_in if is_made else allocation.made_in) not in programs:
                    net[kind_of(allocation)] += hint(allocation.request.size) * (1 if is_made else -1)
        return any(net.values())

    def _bytes_made(self, programs: range) -> int:
        made = (each for index in programs for each in made_in(self.tracing.recorder.programs[index]))
        return sum(hint(each.request.size) for each in made if each.phase in MODEL_PHASES)
