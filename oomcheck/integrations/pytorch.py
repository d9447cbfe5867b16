"""The parts of PyTorch that a job meets outside its steps: loading weights, schedulers, TorchScript and exports."""

import contextlib
import copy
import functools
import inspect
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from oomcheck.cuda.rules import TORCH
from oomcheck.integrations.no_weights import NoWeights, Renamed, no_weights
from oomcheck.meta.state import slot
from oomcheck.meta.values.marking import marked, wants_marks
from oomcheck.patching import patch, patch_on_import, patch_present, wrap
from oomcheck.tracing.annotator import annotator


def _load_state_dict(
    original: Any, module: nn.Module, state_dict: Any, strict: bool = True, assign: bool = False
) -> Any:
    """Loads a state dict only with `assign`, which replaces the weights. Copying into them allocates nothing."""
    if isinstance(state_dict, NoWeights):
        state_dict.stand_for(module)
    elif not state_dict and slot.tracing and (source := slot.tracing.part(Renamed).source()) is not None:
        source.stand_for(module)
    elif assign:
        original(module, state_dict, strict=False, assign=True)
    return nn.modules.module._IncompatibleKeys([], [])


def _save(module: nn.Module, f: Any, **_: Any) -> None:
    torch.save(module.state_dict(), f)


def _script(obj: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `torch.jit.script`, and runs the Python as it is: TorchScript cannot take symbolic sizes."""
    if isinstance(obj, nn.Module):  # a class of its own, so that a copy of the module does not call the original
        kind, obj = type(obj), copy.copy(obj)
        obj.__class__ = type(kind.__name__, (kind,), {"forward": _script(kind.forward), "save": _save})
    if not inspect.isroutine(obj):
        return obj

    @functools.wraps(obj)
    def scripted(*args: Any, **kwargs: Any) -> Any:
        with annotator().scripted(obj.__qualname__):
            return obj(*args, **kwargs)

    return scripted


def _call(model: Any, args: Any, kwargs: Any) -> None:
    model(*(args if isinstance(args, tuple | list) else [] if args is None else [args]), **kwargs or {})


def _trace(func: Any, example_inputs: Any = None, *_: Any, example_kwarg_inputs: Any = None, **__: Any) -> Any:
    """Takes the place of `torch.jit.trace`, and calls the function once.

    PyTorch's tracer would turn every size that oomcheck reads into a tensor.
    """
    _call(func, example_inputs, example_kwarg_inputs)
    return _script(func)


def _run_as_exported(model: Any, args: Any = None, kwargs: Any = None) -> None:
    """Calls the model in evaluation mode, as an exporter does.

    The rest of an exporter's work needs real weights, and is on the host.
    """
    if isinstance(model, nn.Module) and args is not None:
        modes = [(module, module.training) for module in model.modules()]
        try:
            _call(model.eval(), args, kwargs)
        finally:
            for module, mode in modes:
                module.training = mode


def _export_onnx(model: Any, args: Any = (), f: Any = None, *_: Any, kwargs: Any = None, **__: Any) -> None:
    if isinstance(args, tuple) and args and type(args[-1]) is dict and kwargs is None:
        args, kwargs = args[:-1], args[-1]
    _run_as_exported(model, args, kwargs)
    if isinstance(f, str | os.PathLike):
        Path(f).write_bytes(b"")


def _add_graph(writer: Any, model: Any, input_to_model: Any = None, *_: Any, **__: Any) -> None:
    """Calls the model as TensorBoard's `add_graph` would. A model that has been traced already is given no input."""
    _run_as_exported(model, None if isinstance(input_to_model, list) and not input_to_model else input_to_model)


@contextlib.contextmanager
def keeping_rates(owners: Iterable[Any]) -> Iterator[None]:
    """Keeps the learning rates true around a jump's change to these objects, among which may be schedulers.

    Most of those work each rate out from the last, so a drop in a skipped step would be lost. Each has a closed form
    too, which gives the factor for the steps that are skipped. Chained schedulers multiply their factors.
    """
    schedulers = {id(each): each for each in owners if hasattr(type(each), "_get_closed_form_lr")}.values()
    before = [scheduler._get_closed_form_lr() for scheduler in schedulers]
    rates = [(group, group["lr"]) for scheduler in schedulers for group in scheduler.optimizer.param_groups]
    yield
    for group, rate in rates:
        group["lr"] = rate
    for scheduler, earlier in zip(schedulers, before, strict=True):
        groups = scheduler.optimizer.param_groups
        for group, old, new in zip(groups, earlier, scheduler._get_closed_form_lr(), strict=False):
            if type(group["lr"]) is float:
                group["lr"] = group["lr"] * (new / old) if old else new
        scheduler._last_lr = [group["lr"] for group in groups]


def _reduce_on_plateau(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Steps `ReduceLROnPlateau`, and marks the learning rates as unknown.

    They follow a score, so a script that stops at a low rate branches on an unknown value.
    """
    original(scheduler, *args, **kwargs)
    if wants_marks():
        for group in scheduler.optimizer.param_groups:
            group["lr"] = marked(group["lr"])
        scheduler._last_lr = marked(scheduler._last_lr)


def _validate(original: Any, *args: Any, **kwargs: Any) -> None:
    """Runs a distribution's checks of values so that they pass.

    An older torch checks a distribution's values with `all()`, where a newer one has an operator for checks.
    """
    all_along = torch.Tensor.all

    def passes(tensor: torch.Tensor, *dims: Any, **options: Any) -> torch.Tensor:
        return all_along(tensor, *dims, **options) if dims or options else torch._is_all_true(tensor)

    with mock.patch.object(torch.Tensor, "all", passes):
        original(*args, **kwargs)


def install() -> None:
    if TORCH < (2, 9):
        for name in ("__init__", "_validate_sample"):
            wrap(torch.distributions.Distribution, name, _validate)
    wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", _reduce_on_plateau)
    patch_on_import("torch.onnx", "export", _export_onnx)
    patch_on_import("torch.utils.tensorboard.writer", "SummaryWriter.add_graph", _add_graph)
    if TORCH >= (2, 15):  # `torch.jit.script` is gone by 2.16, and fvcore still calls it as it is imported
        vars(torch.jit).setdefault("script", _script)
    patch(torch, "jit.script", _script)
    patch_present(torch.jit, {"trace": _trace})


def skip_weights() -> None:
    patch(torch, "hub.load_state_dict_from_url", no_weights)
    patch_on_import("torch.utils.model_zoo", "load_url", no_weights)
    wrap(nn.Module, "load_state_dict", _load_state_dict)
