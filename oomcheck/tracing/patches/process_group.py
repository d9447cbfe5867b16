"""Makes this process one rank of a group whose other ranks do not exist, and are taken to hold the same values."""

import inspect
import os
import sys
from collections.abc import Callable
from itertools import chain
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from oomcheck.meta.recorder import made_in
from oomcheck.meta.state import slot
from oomcheck.patching import patch, require, when_imported, wrap, wrap_on_import
from oomcheck.tracing.patches import sent_objects
from oomcheck.tracing.patches.groups import is_on_host, note_use, own_rank, replace_function


def _note_new(group: Any, backend: Any) -> None:
    """Notes a new group. Only NCCL's have a communicator, and with `device_id` each has one at once."""
    if slot.tracing and isinstance(group, dist.ProcessGroup):
        if backend and "nccl" not in str(backend).lower() and str(backend) not in ("fake", "undefined"):
            slot.tracing.ranks.groups[group.group_name] = False
        elif slot.tracing.kept.get("eager communicators"):
            note_use(group)


def _init_process_group(original: Any, *args: Any, **kwargs: Any) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    given = inspect.signature(original).bind(*args, **kwargs).arguments
    size = given["world_size"] if given.get("world_size", -1) > 0 else int(os.environ.get("WORLD_SIZE", 1))
    original("fake", rank=own_rank(), world_size=size, store=FakeStore())
    if slot.tracing:
        slot.tracing.ranks.count, slot.tracing.kept["eager communicators"] = size, given.get("device_id") is not None
    _note_new(dist.group.WORLD, given.get("backend"))


def _new_group(original: Any, *args: Any, backend: Any = None, **options: Any) -> Any:
    group = original(*args[:2], **{name: value for name, value in options.items() if name != "pg_options"})
    _note_new(group, args[2] if len(args) > 2 else backend)
    return group


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Stands for a broadcast, a wait or a check among ranks.

    Rank 0 is the source of a broadcast, and waits for nobody.
    """


def _barrier(_: Any, group: Any = None, *args: Any, **kwargs: Any) -> None:
    note_use(group)


def _before_forward(original: Any, ddp: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives DDP a communication hook that does nothing, unless it has one.

    DDP's own all-reduce fails on the fake group. It works in place, so this allocates the same.
    """
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    if not ddp._comm_hooks:
        ddp.register_comm_hook(None, noop_hook)
    return original(ddp, *args, **kwargs)


def _join_mesh(original: Any, mesh: Any) -> Any:
    """Has a mesh take its rank's card unless CUDA has been started, which PyTorch leaves out for a fake group."""
    group, tracing = original(mesh), slot.tracing
    if tracing and mesh.device_type == "cuda" and not (tracing.cards.is_chosen or tracing.recorder.most_ever_held):
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", own_rank() % tracing.cards.count)))
    return group


def _patch_mesh(module: Any) -> None:
    patch(module, "init_process_group", dist.init_process_group)
    if hasattr(module.DeviceMesh, name := "_setup_world_group_and_device"):  # older releases always take the card
        wrap(module.DeviceMesh, name, _join_mesh)


def _synchronised_forward(original: Any, *args: Any) -> Any:
    """Runs `SyncBatchNorm` as if a graph were being captured, so that it does not look for ranks with no samples.

    Here all have some.
    """
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
        return original(*args)


def _get_backend(original: Any, group: Any = None) -> Any:
    """The backend that a real run would report, but the fake one for a pipeline.

    A pipeline's stages ask one another for their shapes, unless they know that nobody will answer.
    """
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if caller.startswith("torch.distributed.pipelining"):
        return original(group)
    return dist.Backend.GLOO if group and is_on_host(group) else dist.Backend.NCCL


def _spawn(
    _: Any,
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    nprocs: int = 1,
    join: bool = True,
    *rest: Any,
    **options: Any,
) -> Any:
    note_spawn(nprocs)
    fn(own_rank(), *args)
    return None if join else torch.multiprocessing.ProcessContext([], [])


def note_spawn(processes: int) -> None:
    """Notes that this process is about to run one of `processes` ranks that it would have started."""
    if tracing := slot.tracing:
        siblings, events = tracing.ranks.siblings, list(chain.from_iterable(tracing.recorder.programs))
        siblings.count, siblings.spawned_at = processes - 1, len(events)
        lines = (allocation.site.line for allocation in made_in(events) if not allocation.card)
        siblings.parent_line, tracing.cards.context_line = next(lines, tracing.cards.context_line), ""


def install() -> None:
    replace_function("init_process_group", _init_process_group)
    replace_function("new_group", _new_group)
    replace_function("barrier", _barrier)
    for name in ("broadcast_object_list", "monitored_barrier"):
        replace_function(name, _nothing)
    sent_objects.install()
    patch(dist, "is_nccl_available", lambda: True)
    wrap(dist, "get_backend", _get_backend)
    when_imported("torch.distributed.device_mesh", _patch_mesh)
    wrap(torch.nn.modules._functions.SyncBatchNorm, "forward", _synchronised_forward)
    ddp = torch.nn.parallel.distributed
    patch(ddp, "_verify_param_shape_across_processes", _nothing)
    wrap(require(ddp, "DistributedDataParallel"), "_pre_forward", _before_forward)
    for name in ("spawn", "start_processes"):
        wrap_on_import("torch.multiprocessing", name, _spawn)
        wrap_on_import("torch.multiprocessing.spawn", name, _spawn)
