"""Traces the script that a `command` config names."""

import os
import re
import tempfile
from collections.abc import Mapping
from typing import IO, Any

from oomcheck import chatter
from oomcheck.command import Command
from oomcheck.config.settings import Settings
from oomcheck.errors import OomcheckError, TraceError
from oomcheck.forks import Isolation
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import TRIFLE, distinct
from oomcheck.meta.ranks import Siblings
from oomcheck.run import installing, trainings
from oomcheck.run.children.board import Key, PassRequest
from oomcheck.run.children.root import Gathered, Root
from oomcheck.run.one_pass import Finished, Plan
from oomcheck.run.passes import Passes
from oomcheck.run.ranks import first_card, fullest
from oomcheck.trace.format import Branches, Trace
from oomcheck.trace.symbols import Shape
from oomcheck.tracing import tracer
from oomcheck.tracing.branch_search import largest_branches
from oomcheck.tracing.patches.allocator_settings import inherited_variables
from oomcheck.tracing.single_pass import Choices, Pass

_LINES_SHOWN, _BYTES_READ = 12, 2**17
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def trace_script(settings: Settings, gpu: Gpu, shape: Shape, isolation: Isolation) -> Trace:
    """Traces the command, or raises InputError or TraceError.

    A script decides its own shapes, so `shape` is not used.
    """
    installing.install()
    untested = tracer.release_warnings(gpu)
    command = settings.parsed_command()
    if not (settings.extensions or command.environment or command.needs_own_process):
        modules = [command.target.partition(":")[0]] if command.kind in ("module", "function") else []
        launched = [os.path.abspath(word) for word in command.arguments if word.endswith(".py")][:1]
        isolation.preload(modules, [command.target] if command.kind == "file" else launched)

    def trace_next(earlier: Mapping[Key, tuple[Choices, Plan]]) -> trainings.Training:
        with tempfile.TemporaryFile() as output:
            request = PassRequest(settings, gpu, Choices(symbolic=True), Plan(), earlier, inherited_variables())
            return _CommandPasses(request, command, isolation, output).trace()

    trace = trainings.heaviest(trace_next, gpu)
    trace.guesses[:] = distinct([*trace.guesses, *untested])
    return trace


class _CommandPasses(Passes):
    def __init__(self, request: PassRequest, command: Command, isolation: Isolation, output: IO[bytes]) -> None:
        # A length file may hold longer samples than the pass meets, and a short loop has room only for those.
        super().__init__(Plan(), shortens_loops=not request.settings.data and request.settings.rehearse != "all")
        self._request, self._command, self._isolation, self._output = request, command, isolation, output
        self._whole: tuple[Gathered, Choices, Plan] | None = None
        """The results of the first pass that got through, which alone runs the command on past this training."""
        self.rank = 0

    def trace(self) -> trainings.Training:
        try:
            trace = fullest.fullest_rank(self.of_rank)
        except TraceError as error:
            error.output = "\n".join(self._last_output(_LINES_SHOWN))
            raise
        assert trace.script and self._whole
        trace.script.loop["output"] = self.first_output
        trace.guesses.extend(self.guesses)
        gathered, choices, plan = self._whole
        return trainings.Training(trace, gathered, choices, plan._replace(is_brief=True, precedents={}))

    def _run_once(self, choices: Choices, host: Siblings | None = None) -> Any:
        """Runs the command once, and gives what came of this training."""
        request = self._request._replace(
            choices=choices, plan=self._plan, rank=self.rank, host=host, shelved=self._isolation.shelved
        )

        def work() -> Gathered:
            for descriptor in (1, 2):
                os.dup2(self._output.fileno(), descriptor)
            chatter.allow()  # a script's output is held back as a whole
            Root(request, self._command, self._isolation).take_part()

        self._output.seek(0)
        self._output.truncate()
        gathered = self._isolation.run(work)
        self._isolation.shelved = {**self._isolation.shelved, **gathered.shelved}
        if isinstance(gathered.outcome, OomcheckError):
            raise gathered.outcome
        if isinstance(gathered.outcome, Finished) and not self._whole:
            self._whole = gathered._replace(outcome=None, shelved={}), choices, self._plan
            self._request = self._request._replace(target=gathered.key)
        return gathered.outcome

    def of_rank(self, rank: int) -> Pass:
        """The heaviest pass of one rank. That of rank 0 includes what other processes put on its card."""
        self.rank = rank
        first = self.first()
        trace = largest_branches(self.run, first, Branches())
        if rank or not (siblings := first.siblings):
            return first._replace(trace=trace)
        gpu = self._request.gpu
        visit = self._run_guest(first.choices, siblings) if siblings.count else first_card.Visit()
        return first._replace(
            trace=first_card.with_parent(first_card.with_guests(trace, gpu, siblings, visit), siblings),
            peers=first.peers | ({1} if visit.peak > siblings.peak + TRIFLE * gpu.capacity_bytes else set()),
            singled_out=frozenset(each for test, each in siblings.singled_out.items() if test not in visit.same_tests),
        )

    def _run_guest(self, choices: Choices, of_rank_zero: Siblings) -> first_card.Visit:
        try:
            visit = self._run_once(choices, of_rank_zero)
        except TraceError:
            visit = None
        return visit if isinstance(visit, first_card.Visit) else first_card.Visit(failed=True)

    def _last_output(self, count: int) -> list[str]:
        """The last lines that the latest pass printed. Of a progress bar that redraws its line, only the last state."""
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _BYTES_READ, 0))
        text = _ESCAPES.sub("", self._output.read().decode(errors="replace"))
        lines = (line.rstrip("\r").rpartition("\r")[2].rstrip()[:300] for line in text.split("\n"))
        return [line for line in lines if line][-count:]
