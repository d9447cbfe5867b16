"""Takes the place of `torch.compile`: the real one where it can be traced, and else the plain code with a doubt."""

import functools
import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import nn

from oomcheck.config.settings import DYNAMIC_SAMPLERS, Settings
from oomcheck.guesses import MEASURE_IT, as_clause, either_way
from oomcheck.locations import PACKAGE
from oomcheck.meta.state import current, slot
from oomcheck.patching import patch, wrap
from oomcheck.trace.format import traced_eagerly
from oomcheck.trace.symbols import BATCH
from oomcheck.tracing.compiler import higher_order, inlined
from oomcheck.tracing.compiler.state import compilation
from oomcheck.tracing.compiler.unpatched import unpatched

_TRACED_BACKENDS = ("inductor", "aot_eager")
_GRAPH_MODES = ("reduce-overhead", "max-autotune")
_TIMED_OPTIONS = ("max_autotune", "max_autotune_gemm")
_COMPILER_FILES = (
    "<compiled",
    *(os.path.join(os.path.dirname(torch.__file__), part) for part in ("_inductor", "_functorch")),
)


def _changes_nothing(options: dict[str, Any]) -> bool:
    """Whether `torch.compile` with these options leaves the code as it is.

    Dynamo's debugging backends run the same operators. Flex attention outside compiled code uses one.
    """
    backend = options.get("backend")
    debugging = backend == "eager" or getattr(backend, "__module__", "") == "torch._dynamo.backends.debugging"
    switched_off = os.environ.get("TORCHDYNAMO_DISABLE") == "1" or torch._dynamo.config.disable
    return bool(options.get("disable") or debugging or switched_off)


def _not_modelled(options: dict[str, Any]) -> str:
    """Why compiling with these options cannot be traced, or ""."""
    backend, mode = options.get("backend") or "inductor", options.get("mode") or ""
    chosen = {name.replace("-", "_") for name, value in (options.get("options") or {}).items() if value}
    if backend == "cudagraphs" or mode in _GRAPH_MODES or "triton.cudagraphs" in chosen:
        return "the memory pools of CUDA graphs are not modelled"
    if backend not in _TRACED_BACKENDS:
        return f"the backend {getattr(backend, '__name__', backend)} is not modelled"
    if mode.startswith("max-autotune") or chosen.intersection(_TIMED_OPTIONS):
        return "max-autotune chooses its kernels by timing them on a card"
    return ""


@functools.cache
def _prepare() -> str:
    """Loads the compiler, which takes seconds, and says why if this release of torch will not do."""
    if not torch.backends.cuda.is_built():  # autograd asks a fake CUDA tensor for its stream, and the process aborts
        return "that needs a CUDA build of torch, though no GPU"
    try:
        with unpatched():
            for name in ("fake_cuda", "wrapper", "frames"):
                import_module(f"{__package__}.{name}").install()
    except Exception as error:
        return f"the compiler of torch {torch.__version__} is not as oomcheck expects ({_first_line(error)})"
    return ""


def _compiled(original: Callable[..., Any], model: Any, options: dict[str, Any]) -> Any:
    """The model as the real `torch.compile` gives it, or None where the model is to run as it is."""
    if _changes_nothing(options):
        return None
    if reason := _not_modelled(options):  # so how far eager code is from it has not been measured either
        remedy = f"Compile with the default backend and mode, or {as_clause(MEASURE_IT)}"
        current().guess(either_way(traced_eagerly(reason), remedy))
        return None
    if reason := compilation().refused or _prepare():
        compilation().left_out = reason
        return None
    if compilation().any_size and options.get("dynamic") is False:
        options = {**options, "dynamic": None}
    with unpatched():
        return original(model, **options)


def _compile(original: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """Stands for `torch.compile`. Whether a function is compiled is decided when each pass first calls it."""
    if model is None:
        return lambda function: _compile(original, function, **options)
    if isinstance(model, nn.Module) and slot.tracing is not None:
        compiled = _compiled(original, model, options)
        # Scripts reach for `_orig_mod`, which this wrapper has too.
        return compiled if compiled is not None else model if options.get("disable") else torch.compiler.disable(model)

    def choose() -> Any:
        if slot.tracing is None:
            return model
        kept = slot.tracing.kept
        if choose not in kept:
            kept[choose] = _compiled(original, model, options)
        return model if kept[choose] is None else kept[choose]

    return inlined.chosen_when_called(model, choose)


def expect(settings: Settings, report: Callable[..., None], *, at_one_shape: bool = False) -> None:
    """Tells the compiler, as a pass starts, which sizes vary. `report` is `Isolation.report`."""
    state = compilation()
    state.any_size, state.report = settings.compile_any_size, report
    if at_one_shape:  # a rehearsal meets its shapes one after another, as the real run does
        evaluated = settings.evaluation.dims if settings.evaluation else {}
        lengths = [name for name, dim in (*settings.dims.items(), *evaluated.items()) if not isinstance(dim, int)]
        state.varying = {BATCH, *lengths} if settings.data and settings.data.sampler in DYNAMIC_SAMPLERS else lengths


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}".rstrip(":. ")


def failure_behind(error: BaseException) -> str:
    """If a pass may well get further without compiling, what to tell the user. Plain sizes are tried first."""
    state = compilation()
    if state.needs_plain_numbers or state.refused:
        return ""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    running = state.graphs and not state.ran_on_symbols and any(file.startswith(_COMPILER_FILES) for file in files)
    return f"compiling it here raised {_first_line(error)}" if state.failed or running else ""


def _load_listed(load: Callable[[str], Any], name: str) -> Any:
    """Loads a function for Dynamo's table of torch's functions, and gives a patch of ours a wrapper of its own.

    The table refuses one function under two names, which our patches may be.
    """
    found = load(name)
    if isinstance(found, FunctionType) and found.__code__.co_filename.startswith(PACKAGE) and "#" not in name:
        module, _, last = name.rpartition(".")
        patch(sys.modules[module], last, lambda *args, **kwargs: found(*args, **kwargs))
    return load(name)


def install() -> None:
    wrap(torch._dynamo.trace_rules, "load_object", _load_listed)  # a library may have the table made anew
    wrap(torch, "compile", _compile)
    higher_order.install(_prepare)
