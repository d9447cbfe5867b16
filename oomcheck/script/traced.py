"""Traces the script that a `command` config names."""

import functools
import os
import re
import tempfile
from collections.abc import Callable
from typing import IO, TypeVar

from oomcheck import chatter
from oomcheck.command import Command, command_of
from oomcheck.config.settings import Settings
from oomcheck.errors import TraceError
from oomcheck.forks import Isolation
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import Guess
from oomcheck.meta.siblings import Siblings
from oomcheck.script import first_card, frameworks, pipeline, saving
from oomcheck.script.one_pass import Liberties, ScriptPass, Stopped
from oomcheck.standins import process_group
from oomcheck.trace.format import Branches, Trace
from oomcheck.trace.symbols import Shape
from oomcheck.tracing import tracer
from oomcheck.tracing.branch_search import largest_branches
from oomcheck.tracing.single_pass import Choices, FailedPass, Pass

T = TypeVar("T")
_LINES_SHOWN, _LINES_KEPT, _BYTES_READ = 12, 200, 2**17
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@functools.cache
def _install() -> None:
    for part in (saving, process_group, pipeline, frameworks):
        part.install()


def trace_script(settings: Settings, gpu: Gpu, shape: Shape, isolation: Isolation) -> Trace:
    """Raises InputError or TraceError. A script decides its own shapes, so `shape` is not used."""
    untested = tracer.prepare(gpu)
    _install()
    command = command_of(settings)
    if not settings.extensions and not command.environment:
        isolation.preload(
            [command.target.partition(":")[0]] * (command.kind != "file"), [command.target] * (command.kind == "file")
        )
    with tempfile.TemporaryFile() as output:
        passes = _Passes(settings, command, gpu, isolation, output)
        try:
            trace = pipeline.fullest_rank(passes.of_rank)
        except TraceError as error:
            error.output = "\n".join(_last_lines(output, _LINES_SHOWN))
            raise
    assert trace.script
    trace.script.loop["output"] = passes.first_output
    trace.guesses.extend([*passes.guesses, *untested])
    return trace


class _Passes:
    def __init__(self, settings: Settings, command: Command, gpu: Gpu, isolation: Isolation, output: IO[bytes]) -> None:
        self._settings, self._command, self._gpu = settings, command, gpu
        self._isolation, self._output, self._liberties = isolation, output, Liberties()
        self._latest: Stopped | None = None
        self.rank = 0
        self.guesses: list[Guess] = []
        self.first_output: list[str] = []

    def run(self, choices: Choices) -> Pass | FailedPass:
        done = self._isolated(lambda: self._make(self._settings, choices).run(self.rank))
        self._latest = done if isinstance(done, Stopped) else None
        return done.failure if isinstance(done, Stopped) else done

    def _make(self, settings: Settings, choices: Choices) -> ScriptPass:
        return ScriptPass(settings, self._command, self._gpu, self._isolation, choices, self._liberties)

    def _isolated(self, run: Callable[[], T]) -> T:
        def work() -> T:
            for descriptor in (1, 2):
                os.dup2(self._output.fileno(), descriptor)
            chatter.allow()  # a script's output is held back as a whole
            return run()

        self._output.seek(0)
        self._output.truncate()
        return self._isolation.run(work)

    def of_rank(self, rank: int) -> Pass:
        self.rank = rank
        first = self.first_that_works()
        trace = largest_branches(self.run, first, Branches())
        if not rank and first.siblings and first.siblings.count:
            trace = first_card.with_guests(
                trace, self._gpu, first.siblings, functools.partial(self._visit, first.siblings)
            )
        return first._replace(trace=trace)

    def _visit(self, siblings: Siblings) -> first_card.Visit:
        """Unless it must reach a late load, the guest takes only a few batches, and so needs no survey."""
        brief = self._settings if siblings.loads_late else self._settings.model_copy(update={"survey_timeout": 1e-3})
        return self._isolated(lambda: self._make(brief, Choices(symbolic=False)).run_as_guest(siblings))

    def first_that_works(self) -> Pass:
        """Gives up one liberty after another, of those that the failing pass had taken."""
        choices = Choices(symbolic=True)
        while isinstance(done := tracer.past_checks(self.run, choices), FailedPass):
            assert self._latest
            if self._latest.forced_a_branch:
                self._liberties = self._liberties._replace(forces_branches=False)
            elif self._latest.fed_symbols:
                choices = Choices(symbolic=False)
                self.guesses.append(tracer.needs_concrete_sizes(done.line))
            elif self._latest.skipped_evaluation:
                self._liberties = self._liberties._replace(skips_evaluation=False)
            else:
                raise done.error
        self.first_output = _last_lines(self._output, _LINES_KEPT)
        return done


def _last_lines(output: IO[bytes], count: int) -> list[str]:
    """Of a progress bar that redraws its line, only the last state."""
    output.seek(max(output.seek(0, os.SEEK_END) - _BYTES_READ, 0))
    text = _ESCAPES.sub("", output.read().decode(errors="replace"))
    lines = (line.rstrip("\r").rpartition("\r")[2].rstrip()[:300] for line in text.split("\n"))
    return [line for line in lines if line][-count:]
