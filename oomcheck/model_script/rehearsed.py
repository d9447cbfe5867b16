"""Rehearses a config whose job changes from step to step, in the same passes as a command."""

import functools
import sys
from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from oomcheck.config import arithmetic
from oomcheck.config.settings import Settings
from oomcheck.forks import Isolation
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import distinct
from oomcheck.integrations import extensions, install
from oomcheck.locations import is_users
from oomcheck.meta.call_sites import OUTERMOST
from oomcheck.model_script import libraries, script
from oomcheck.model_script.loop import ModelJob
from oomcheck.model_script.traced import preload, varying_dims
from oomcheck.run.batches.listed import Listed
from oomcheck.run.batches.shelf import Shelf
from oomcheck.run.jumps.budget import BRIEF_STEPS
from oomcheck.run.one_pass import Plan, ScriptPass
from oomcheck.run.passes import Passes
from oomcheck.trace.format import Branches, Trace
from oomcheck.trace.listed_run import ListedRun
from oomcheck.trace.symbols import Shape
from oomcheck.tracing import tracer
from oomcheck.tracing.branch_search import largest_branches
from oomcheck.tracing.patches import allocator_settings
from oomcheck.tracing.single_pass import Choices


def rehearse_job(settings: Settings, gpu: Gpu, run: ListedRun, isolation: Isolation) -> Trace:
    """Rehearses the config's whole run, and gives its trace. Raises InputError or TraceError."""
    install.for_tracing()
    untested = tracer.release_warnings(gpu)
    preload(settings, isolation)

    def trace_with(real: list[str]) -> Trace:
        passes = _ConfigPasses(settings, gpu, run, isolation, real)
        trace = largest_branches(passes.run, passes.first(), Branches())
        return replace(trace, guesses=distinct([*trace.guesses, *passes.guesses, *untested]))

    return libraries.real_or_by_rules(settings, trace_with)


class _ConfigPasses(Passes):
    def __init__(self, settings: Settings, gpu: Gpu, run: ListedRun, isolation: Isolation, real: list[str]) -> None:
        super().__init__(Plan(watched=frozenset({script.__name__})), shortens_loops=settings.rehearse != "all")
        self._isolation = isolation
        self._new_pass = functools.partial(_ConfigPass, settings, gpu, run, isolation, real)

    def _run_once(self, choices: Choices) -> Any:
        return self._isolation.run(lambda: self._new_pass(choices, self._plan).run())


class _ConfigPass(ScriptPass):
    usual_steps = BRIEF_STEPS
    """Our own loop hides nothing from a jump, and searches rehearse it once for each size that they try."""

    def __init__(
        self,
        settings: Settings,
        gpu: Gpu,
        run: ListedRun,
        isolation: Isolation,
        real: list[str],
        choices: Choices,
        plan: Plan,
    ) -> None:
        super().__init__(settings, gpu, isolation, Shelf({}, lambda name, item: None), choices, plan)
        self._run, self._real, unknowns = run, real, self.tracing.unknowns
        largest = {name: max(column) for name, column in run.shapes.items()}
        unknowns.bounds = {line: arithmetic.evaluate(bound, largest) for line, bound in settings.bounds.items()}
        unknowns.draws_shape_batches = True
        allocator_settings.follow_environment(self.tracing, allocator_settings.inherited_variables())

    def _execute(self) -> None:
        run, job = self._run, ModelJob(self._settings, self._real)
        extensions.apply_declarations()
        lengths = [run.steps] if len(run.epochs) == 1 else list(map(len, run.epochs))
        epochs = [self._loader("training", rows, run.worst, n) for rows, n in zip(run.epochs, lengths, strict=True)]
        evaluation = self._loader("evaluation", run.evaluation, run.worst_of_evaluation, len(run.evaluation))
        script.train(job, [*job.own_parts, *_modules_behind(job.own_parts)], run, epochs, evaluation or None)

    def _loader(self, role: str, rows: list[int], worst: list[int], length: int) -> DataLoader[Shape]:
        return DataLoader(Listed(role, self._run.shapes, varying_dims(self._settings), rows, worst, length), None)

    def _completed(self, trace: Trace) -> Trace:
        assert trace.script
        return replace(trace, script=replace(trace.script, endless=self._run.endless))


def _modules_behind(parts: list[Any]) -> list[ModuleType]:
    """The user's Python modules that define these models, optimizers and functions."""
    owners = (each for part in parts for each in (part.modules() if isinstance(part, nn.Module) else [part]))
    modules = (sys.modules.get(name) for name in dict.fromkeys(getattr(each, "__module__", "") for each in owners))
    return [module for module in modules if module and is_users(vars(module).get("__file__") or "<")]


OUTERMOST.append(_ConfigPass._execute.__code__)
