"""One run of a script under the tracer, in a fork that ends with it."""

import contextlib
import os
import re
import sys
import time
import traceback
import weakref
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from oomcheck.command import Command, rank_environment
from oomcheck.config.references import import_file
from oomcheck.config.settings import Settings
from oomcheck.errors import OomcheckError, TraceError
from oomcheck.forks import Isolation
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import doubt
from oomcheck.locations import PACKAGE
from oomcheck.meta.call_sites import current_line, failing_line
from oomcheck.meta.siblings import Siblings
from oomcheck.meta.state import slot
from oomcheck.patching import wrap
from oomcheck.script import first_card, groups, host_tensors, summary, writing
from oomcheck.script.branches import ScriptListener
from oomcheck.script.execute import execute
from oomcheck.script.loaders import Loaders
from oomcheck.script.observer import OWNERS, ScriptObserver
from oomcheck.script.timeline import TracedStep, steps_in
from oomcheck.standins import extensions
from oomcheck.standins.transformers import remote_code
from oomcheck.trace.labels import Phase
from oomcheck.tracing import failures, instrument
from oomcheck.tracing.compiler import entry as compiler
from oomcheck.tracing.compiler.inlined import unless_compiling
from oomcheck.tracing.single_pass import Choices, FailedPass, Pass, failed_pass, new_tracing, observed_by, rank_of

_MOST_STEPS = 1500
_TIMEOUTS = 4
"""`trace_timeout` is for a script that hangs. Steps that keep coming may take so many times as long."""


class Liberties(NamedTuple):
    """What a pass does that the script would not. Each may make a script fail, and is then given up."""

    forces_branches: bool = True
    skips_evaluation: bool = True


class Stopped(NamedTuple):
    """A pass that failed, and which liberties it had taken by then."""

    failure: FailedPass
    fed_symbols: bool
    forced_a_branch: bool
    skipped_evaluation: bool


class ScriptPass:
    def __init__(
        self,
        settings: Settings,
        command: Command,
        gpu: Gpu,
        isolation: Isolation,
        choices: Choices,
        liberties: Liberties,
    ) -> None:
        self._settings, self._command, self._isolation, self._choices = settings, command, isolation, choices
        self._first_step_at = 0.0
        self._host: Siblings | None = None
        self._tracing = tracing = new_tracing(gpu, {}, choices)
        tracing.in_script, tracing.fakes_large_tensors = True, host_tensors.needs_no_values
        tracing.algebra.only_reporting = lambda: (
            tracing.recorder.phase is Phase.OPTIMIZER and tracing.ledger is tracing.recorder
        )
        tracing.bounds, tracing.least_sizes = dict(settings.bounds), settings.least_sizes
        tracing.cards = settings.gpu.count or command.visible_cards or command.local_ranks
        tracing.siblings.count = command.local_ranks - 1
        self._observer = ScriptObserver(
            tracing, self._stop, skips_evaluation=liberties.skips_evaluation, survey_seconds=settings.survey_timeout
        )
        self._listener = ScriptListener(self._observer, forces=liberties.forces_branches)
        self._loaders = Loaders(
            tracing,
            self._observer,
            None if settings.data else settings.survey_timeout,
            isolation.report,
            symbolic=choices.symbolic,
        )

    def run(self, rank: int = 0) -> Pass | Stopped:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        self._tracing.rank = rank
        self._hook()
        # The user runs this command as it is, so its own `trust_remote_code` decides.
        with observed_by(self._observer), instrument.heard_by(self._listener), remote_code(True):
            os.environ.update({**self._command.environment, **rank_environment(self._command)})
            if rank and self._command.launcher:
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % self._command.local_ranks))
            try:
                compiler.expect(self._settings, self._isolation.report)
                for file in self._settings.extensions:
                    import_file(file)
                extensions.apply_declarations()
                execute(self._command)
            except SystemExit as error:
                if error.code or self._left_mid_loop():
                    return self._stopped(error)
                return self._finish()
            except OomcheckError:
                raise
            except (Exception, KeyboardInterrupt) as error:
                if not (self._observer.pacer.is_steady and _was_saving(error)):
                    return self._stopped(error)
                traceback.print_exception(error)
                self._tracing.guess(
                    doubt(
                        f"The script raised {type(error).__name__} while saving at {failing_line(error)}, perhaps "
                        "since its tensors have no memory, and what follows was not traced.",
                        "Turn saving off for the check.",
                        line=failing_line(error),
                    )
                )
                return self._finish()
            return self._finish()

    def run_as_guest(self, of_rank_zero: Siblings) -> first_card.Visit:
        """Runs rank 1 for as long as it takes to see what that puts on the first card."""
        self._host = of_rank_zero
        first_card.become_guest(self._tracing, of_rank_zero)
        try:
            failed = isinstance(self.run(1), Stopped)
        except TraceError:
            failed = True
        return first_card.visit_of(self._tracing, of_rank_zero, failed=failed)

    def _hook(self) -> None:
        observer = self._observer

        def iterate(original: Any, loader: DataLoader[Any]) -> Any:
            return self._loaders.iterate(loader) if slot.tracing and not self._tracing.fetching else original(loader)

        def make(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            observer.optimizer_made(optimizer)
            original(optimizer, *args, **kwargs)

        def note_owner(owner: nn.Module, _: str, part: nn.Module | None) -> None:
            if part is not None:
                with contextlib.suppress(TypeError):  # a module that defines `__eq__` has no hash
                    OWNERS.setdefault(part, weakref.ref(owner))

        wrap(DataLoader, "__iter__", iterate)
        wrap(torch.optim.Optimizer, "__init__", make)
        register_optimizer_step_post_hook(lambda optimizer, *_: observer.optimizer_stepped(optimizer))
        nn.modules.module.register_module_module_registration_hook(unless_compiling(note_owner))
        observer.on_step = self._on_step

    def _on_step(self, count: int) -> None:
        self._isolation.report("Tracing the script's steps", count, None, untimed=True)
        if self._host and first_card.has_seen_enough(self._tracing, self._host):
            self._stop()
        self._first_step_at = self._first_step_at or time.monotonic()
        if count > _MOST_STEPS or time.monotonic() - self._first_step_at > _TIMEOUTS * self._settings.trace_timeout:
            self._tracing.guess(
                doubt(
                    f"The loop at {current_line()} could not be cut short, and was left after {count:,} steps.",
                    "Give the script a run of fewer steps, so that the code after the loop is checked too.",
                    line=current_line(),
                )
            )
            self._stop()

    def _left_mid_loop(self) -> bool:
        """An exit with no error ends a run, unless batches were left and no counter said to stop."""
        step, pacer = self._observer.step, self._observer.pacer
        return (
            step is not None
            and step.backward
            and step.feed is not None
            and step.feed.remaining > 0
            and not pacer.is_steady
        )

    def _stop(self) -> NoReturn:
        """Ends the pass where it stands. An exception would run the script's own `finally` blocks."""
        if self._host:
            self._isolation.finish(first_card.visit_of(self._tracing, self._host, failed=False))
        self._isolation.finish(self._finish(cut_short=True))

    def _finish(self, *, cut_short: bool = False) -> Pass:
        observer, tracing = self._observer, self._tracing
        if not cut_short:
            observer.finish_step()
        observer.pacer.finish()
        steps = steps_in(observer.pacer.timeline)
        if not any(step.backward for step in steps):
            on_cpu = " Its model stayed on the CPU." if observer.optimizers and not observer.models else ""
            raise TraceError(
                f"The script ended without a backward pass on the GPU.{on_cpu}",
                "Give the command that trains, with the arguments that make it use the GPU.",
            )
        self._listener.report(tracing)
        if line := groups.keeps_for_each_shape(steps, tracing.gpu.capacity_bytes // 10_000):
            tracing.guess(
                doubt(
                    f"The code at {line} keeps a tensor for each shape that it meets, and only some were traced.",
                    "Keep one tensor for the largest shape, and slice it.",
                    line=line,
                )
            )
        observer.label_evaluations()
        loop = summary.summarise(observer, self._loaders.loaders)
        rank = rank_of(tracing.recorder)
        trace = writing.write_trace(observer, self._loaders.epochs, max(tracing.ranks, self._command.ranks), loop)
        tracing.siblings.first_visible = first_card.first_visible()
        peers = frozenset(tracing.peers)
        return Pass(trace, self._choices, rank, list(tracing.branches), peers=peers, siblings=tracing.siblings)

    def _stopped(self, error: BaseException) -> Stopped:
        _print_traceback(error)
        failure, timeline = failed_pass(self._tracing, error), self._observer.pacer.timeline
        skipped = any(
            not isinstance(entry, TracedStep) and not steps_in(entry.entries)[0].backward for entry in timeline
        )
        return Stopped(
            failure._replace(error=_explain(error, failure.error)),
            bool(self._tracing.shape),
            bool(self._listener.forced),
            skipped,
        )


def _print_traceback(error: BaseException) -> None:
    """As Python would have printed it: without the frames that run the script, and for an exit only its message."""
    if isinstance(error, SystemExit):
        print(error.code if isinstance(error.code, str) else "", file=sys.stderr)
        return
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(PACKAGE):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def _was_saving(error: BaseException) -> bool:
    return any("save" in frame.name.lower() for frame in traceback.extract_tb(error.__traceback__))


def _explain(error: BaseException, usual: TraceError) -> TraceError:
    where = f" at {line}" if (line := failing_line(error)) else ""
    if isinstance(error, SystemExit) and (missing := re.search(r"No module named '?([\w.]+)", str(error.code))):
        # `python -m` exits with a message, where an import would raise.
        return TraceError(
            f"The command needs `{missing[1]}`, which is not installed.",
            "Run oomcheck in the environment that you train in.",
            "script",
        )
    if isinstance(error, SystemExit):
        return TraceError(
            f"The script exited{where} with {error.code or 0!r}, before its training was over.", "Check its arguments."
        )
    if isinstance(error, EOFError) or (isinstance(error, ValueError) and "stdin" in str(error)):
        return TraceError(
            f"The script waits for input{where}.", "Give the answer as an argument, or in the environment.", "oomcheck"
        )
    if isinstance(error, ModuleNotFoundError):
        return TraceError(
            f"The script imports `{error.name}`{where}, which is not installed.",
            "Run oomcheck in the environment that you train in.",
            usual.fault,
        )
    if isinstance(error, failures.UntraceableOperator):
        return usual
    return TraceError(usual.reason.replace("The job", "The script", 1), "Check that the command runs as it is given.")
