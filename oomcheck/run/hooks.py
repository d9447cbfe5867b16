"""Patches PyTorch so that a script's pass hears of its loaders, models and optimizers, and of its clipping."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from oomcheck.meta.state import slot
from oomcheck.patching import patch, require, wrap
from oomcheck.run.batches.loaders import Loaders
from oomcheck.run.jumps import library_code
from oomcheck.run.observer import OWNERS, ScriptObserver
from oomcheck.tracing.compiler.inlined import unless_compiling

_CLIPPING = ("get_total_norm", "clip_grads_with_norm_")
"""The two halves of `clip_grad_norm_`, which frameworks also call by themselves."""


def install(observer: ScriptObserver, loaders: Loaders) -> None:
    """Puts the hooks in for the rest of this process, which is the pass's own."""

    def iterate(original: Any, loader: DataLoader[Any]) -> Any:
        if not slot.tracing or slot.tracing.fetching:
            return original(loader)
        observer.batches_queued = max(observer.batches_queued, loader.num_workers * (loader.prefetch_factor or 0))
        with library_code.unheard():
            return loaders.iterate(loader)

    def make(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        observer.optimizer_made(optimizer)
        original(optimizer, *args, **kwargs)

    def add_hooks(original: Any, step: Callable[..., Any]) -> Any:
        """Has PyTorch's own optimizers rehearsed. PyTorch wraps the `step` of each class of optimizer in this, once."""
        return original(_rehearsed_step(observer, step) if step.__module__.startswith("torch.optim.") else step)

    wrap(DataLoader, "__iter__", iterate)
    wrap(Optimizer, "__init__", make)
    patch(Optimizer, "profile_hook_step", staticmethod(functools.partial(add_hooks, Optimizer.profile_hook_step)))
    register_optimizer_step_post_hook(lambda optimizer, *_: observer.optimizer_stepped(optimizer))
    nn.modules.module.register_module_module_registration_hook(unless_compiling(_note_owner))
    for name in filter(functools.partial(hasattr, nn.utils), _CLIPPING):
        wrap(nn.utils, name, functools.partial(_clip, observer))
        patch(nn.utils.clip_grad, f"_{name}", require(nn.utils, name))


def _note_owner(owner: nn.Module, _: str, part: nn.Module | None) -> None:
    if part is not None:
        with contextlib.suppress(TypeError):  # a module that defines `__eq__` has no hash
            OWNERS.setdefault(part, weakref.ref(owner))


def _rehearsed_step(observer: ScriptObserver, step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def rehearsed(optimizer: Optimizer, closure: Any = None) -> Any:
        if slot.tracing and observer.runs_own_code:
            return observer.rehearsal.step_optimizer(step, optimizer, closure)
        return step(optimizer, closure)

    return rehearsed


def _clip(observer: ScriptObserver, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (args and slot.tracing and observer.runs_own_code):
        return original(*args, **kwargs)
    tensors = [args[0]] if isinstance(args[0], Tensor) else list(args[0])
    options = tuple(each for each in (*args[1:], *kwargs.values()) if not isinstance(each, float | torch.Tensor))
    run = functools.partial(original, tensors, *args[1:], **kwargs)
    return observer.rehearsal.call_on_weights((original, options), tensors, run)
