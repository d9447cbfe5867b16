"""The pass of one Python process of a command."""

from dataclasses import replace
from typing import NoReturn

from oomcheck.command import Command
from oomcheck.config.settings import Settings
from oomcheck.errors import TraceError
from oomcheck.forks import Isolation
from oomcheck.gpus.gpu import Gpu
from oomcheck.integrations import launchers
from oomcheck.integrations.checkpoints import MissingFiles
from oomcheck.integrations.flash_attn import package as flash_attn
from oomcheck.integrations.transformers.loading import remote_code
from oomcheck.meta.ranks import Siblings
from oomcheck.run import host_tensors, stops
from oomcheck.run.batches.shelf import Shelf
from oomcheck.run.children.exiting import as_python_ends
from oomcheck.run.children.processes import Processes
from oomcheck.run.execute import Executor
from oomcheck.run.one_pass import Plan, ScriptPass, Stopped
from oomcheck.run.ranks import first_card
from oomcheck.run.sources import SourceWatcher
from oomcheck.trace.format import Trace
from oomcheck.tracing.dispatch.state import Dispatch
from oomcheck.tracing.single_pass import Choices

_BATCHES_FOR_STRUCTURE, _BATCHES_OF_A_GUEST = 64, 2
"""So many batches are read where the lengths come from a file, and by a rank that runs only a few steps."""


class CommandPass(ScriptPass):
    def __init__(
        self,
        settings: Settings,
        command: Command,
        gpu: Gpu,
        isolation: Isolation,
        shelf: Shelf,
        choices: Choices,
        plan: Plan,
    ) -> None:
        super().__init__(settings, gpu, isolation, shelf, choices, plan)
        self._command, self._sources, tracing = command, SourceWatcher(), self.tracing
        self.processes = Processes(plan.trainers)
        self._host: Siblings | None = None
        """In the pass of a guest, what rank 0 has learnt."""
        tracing.building, tracing.unknowns.steer = False, self._steering.decide
        tracing.part(Dispatch).fakes_large_tensors = host_tensors.needs_no_values
        tracing.unknowns.bounds, tracing.unknowns.marks_numbers = dict(settings.bounds), choices.symbolic
        tracing.cards.count, tracing.cards.is_count_known = settings.gpu.count or 1, bool(settings.gpu.count)
        tracing.cards.of_machine = settings.gpu.count
        self._loaders.samples = _BATCHES_FOR_STRUCTURE if settings.data else 0
        tracing.part(MissingFiles).are_raised = plan.raises_missing_files
        if plan.has_flash_attn:
            flash_attn.supply_to_all()

    def run_as_guest(self, of_rank_zero: Siblings) -> first_card.Visit:
        """Runs rank 1 for as long as it takes to see what that puts on the first card."""
        self._host, self._loaders.samples, self._observer.steps.keeps_events = of_rank_zero, _BATCHES_OF_A_GUEST, True
        first_card.become_guest(self.tracing, of_rank_zero)
        self.tracing.ranks.own = 1
        try:
            failed = isinstance(self.run(), Stopped)
        except TraceError:
            failed = True
        return self._visit(of_rank_zero, failed=failed)

    def _visit(self, of_rank_zero: Siblings, *, failed: bool) -> first_card.Visit:
        visit = first_card.visit_of(self.tracing, of_rank_zero, failed=failed)
        return visit._replace(peak=self.peak, same_tests=frozenset(self._singled_out()))

    def _singled_out(self) -> dict[str, int]:
        ranks = self.tracing.ranks
        return self._listener.fixed_tests.ranks(max(ranks.count, ranks.launched, ranks.siblings.count + 1))

    def _execute(self) -> None:
        # The user runs this command as it is, so its own `trust_remote_code` decides.
        with remote_code(True), as_python_ends(self.tracing, self.processes, self._end_if_trained):
            launchers.take_seat()
            Executor().execute(self._command)

    def _end_if_trained(self) -> None:
        if not self._left_mid_loop():
            self._stop()

    def _explain(self, error: BaseException, usual: TraceError) -> TraceError:
        stops.print_traceback(error)
        return stops.explain(error, usual, self._observer)

    def _on_step(self) -> None:
        if self._host and first_card.has_seen_enough(self.tracing, self._host):
            self._stop()
        super()._on_step()

    def _watch_loops_that_are_not_jumped(self) -> None:
        if not self._host:
            super()._watch_loops_that_are_not_jumped()

    def _stop(self, *, endless: bool = False) -> NoReturn:
        if self._host:
            self._isolation.finish(self._visit(self._host, failed=False))
        super()._stop(endless=endless)

    def _completed(self, trace: Trace) -> Trace:
        assert trace.script
        siblings = self.tracing.ranks.siblings
        siblings.first_visible, siblings.singled_out = first_card.first_visible(), self._singled_out()
        siblings.peak = self.peak
        on_host = host_tensors.of_machine(self.tracing)
        script = replace(trace.script, sources=self._sources.sources, host_line=self.tracing.host.line)
        return replace(trace, script=replace(script, host_bytes=on_host))
