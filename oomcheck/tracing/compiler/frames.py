"""Lets Dynamo compile the job's frames while the tracer runs, and keeps the tracer's own code out of its sight."""

import builtins
import gc
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from traceback import FrameSummary
from types import FunctionType
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame, exc, trace_rules, utils
from torch._functorch._aot_autograd import runtime_wrappers

from oomcheck.guesses import MEASURE_IT, either_way
from oomcheck.locations import PACKAGE
from oomcheck.meta.call_sites import is_foreign
from oomcheck.meta.state import current
from oomcheck.patching import patch, require, wrap
from oomcheck.tracing.compiler import graphs, inlined
from oomcheck.tracing.compiler.state import compilation
from oomcheck.tracing.compiler.unpatched import unpatched
from oomcheck.tracing.dispatch.mode import MemoryMode
from oomcheck.tracing.hook_calls import HOOKS

_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_STAGE = "Compiling the model"


@contextmanager
def _own_cache() -> Iterator[None]:
    """Gives Inductor a temporary cache folder, since it writes its wrapper to a file even with its caches off."""
    with TemporaryDirectory(prefix="oomcheck-inductor-", ignore_cleanup_errors=True) as folder:
        before, os.environ[_CACHE] = os.environ.get(_CACHE), folder
        try:
            yield
        finally:
            if before is None:
                os.environ.pop(_CACHE)
            else:
                os.environ[_CACHE] = before


@contextmanager
def _compiling() -> Iterator[None]:
    state = compilation()
    state.report(_STAGE, state.graphs, None)
    try:
        with _own_cache(), unpatched():
            yield
    finally:
        gc.collect(1)  # the compiler's cycles hold the tensors that it was shown
        state.report(_STAGE, state.graphs, None, untimed=True)


def _refuse_needless_compile(frame: Any) -> None:
    """Raises if a frame is about to be compiled again only because a guard fails under the tracer.

    Such a guard, on something that the tracer replaces, would fail at every call until Dynamo gave the frame up.
    """
    for entry in eval_frame._debug_get_cache_entry_list(frame.f_code):
        with unpatched():
            holds = entry.guard_manager.check(frame.f_locals)
        if holds:
            failing = entry.guard_manager.check_verbose(frame.f_locals).verbose_code_parts
            raise AssertionError(f"a guard fails under the tracer {' '.join(failing)}")


def _convert(convert: Callable[..., Any], converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    """Has Dynamo compile a frame, and notes failures and the graph breaks that oomcheck causes.

    Dynamo raises `Unsupported` to run a frame uncompiled, as it would on a card. Other errors are ours to report.
    """
    breaks = len(utils.graph_break_reasons)
    try:
        _refuse_needless_compile(frame)
        with _compiling():
            return convert(converter, frame, *args, **kwargs)
    except (exc.BackendCompilerFailed, exc.InternalTorchDynamoError, exc.TorchRuntimeError, AssertionError) as error:
        compilation().failed = True
        compilation().left_out = f"compiling it here raised {type(error).__name__}"  # the job may swallow the error
        raise
    except exc.Unsupported as error:
        _note_own_break(str(error), error.real_stack)
        raise
    finally:
        for reason in utils.graph_break_reasons[breaks:]:
            _note_own_break(reason.reason, reason.user_stack)


def _note_own_break(reason: str, stack: Iterable[FrameSummary]) -> None:
    """Raises a doubt if a function of oomcheck's splits a graph of the job's.

    A wrapper of PyTorch's own, such as DDP's `forward`, has no graph to split.
    """
    if (PACKAGE in reason or "oomcheck." in reason) and any(is_foreign(frame.filename) for frame in stack):
        current().guess(
            either_way(
                "The compiled code calls a function that oomcheck replaces, which splits its graph where a real run "
                "might not.",
                MEASURE_IT,
            )
        )


def _compile_backward(compile_: Callable[..., Any], compiler: Any, **kwargs: Any) -> Any:
    if compiler.compiled_bw is not None:
        return compile_(compiler, **kwargs)
    try:
        with _compiling():
            return compile_(compiler, **kwargs)
    except Exception:
        compilation().failed = True
        raise


def _check_file(check: Callable[..., Any], filename: str | None, *args: Any, **kwargs: Any) -> Any:
    """Has Dynamo skip the tracer's files, as it does those of Python's own library, but for `inlined.py`."""
    ours = filename is not None and filename.startswith(PACKAGE)
    if ours and filename == inlined.__file__:
        return trace_rules.SkipResult(False, "written to be inlined")
    return trace_rules.SkipResult(True, f"it is part of {PACKAGE}") if ours else check(filename, *args, **kwargs)


def _hide_the_tracer() -> None:
    wrap(trace_rules, "check_file", _check_file)
    trace_rules.clear_lru_cache()
    trace_rules.get_torch_obj_rule_map()
    patch(MemoryMode, "__torch_dispatch__", torch.compiler.disable(MemoryMode.__torch_dispatch__))
    inlined.listening.append(require(builtins, HOOKS))
    patch(builtins, HOOKS, inlined.Hooks)
    owners = inlined.Hooks, inlined.Hooks.loops, inlined.Hooks.calls
    members = (getattr(owner, name) for owner in owners for name in vars(owner))
    hooks: list[Any] = [member for member in members if isinstance(member, FunctionType)]
    hooks += [inlined.unless_compiling(print), inlined.chosen_when_called(print, lambda: print)]
    hooks.append(inlined.reading_variables(type(os.environ).__getitem__))
    patch(type(os.environ), "__getitem__", hooks[-1])
    for function in hooks:
        eval_frame.skip_code(function.__code__)
    for name in set(dir(inlined.listening[0])) - set(dir(inlined.Hooks)):  # these split the graph, with a doubt
        setattr(inlined.Hooks, name, getattr(inlined.listening[0], name))


def install() -> None:
    wrap(convert_frame.ConvertFrameAssert, "__call__", _convert)
    wrap(runtime_wrappers, "_AutogradBackwardCompiler.get_or_compile", _compile_backward)
    graphs.install()
    _hide_the_tracer()
