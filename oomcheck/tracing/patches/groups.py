"""What the stand-ins of `torch.distributed` know of this rank and its process groups."""

from collections.abc import Callable
from typing import Any, cast

import torch.distributed as dist
from torch import ScriptObject
from torch.distributed import distributed_c10d

from oomcheck.meta.state import current, slot
from oomcheck.patching import patch, wrap


def replace_function(name: str, wrapper: Callable[..., Any]) -> None:
    wrap(distributed_c10d, name, wrapper)
    patch(dist, name, getattr(distributed_c10d, name))


def own_rank() -> int:
    return slot.tracing.ranks.own if slot.tracing else 0


def unwrapped(group: Any) -> Any:
    """The process group that an operator is given boxed, or by its name. Anything else stays as it is."""
    if isinstance(group, ScriptObject):
        return dist.ProcessGroup.unbox(group)
    return distributed_c10d._resolve_process_group(cast(Any, group)) if isinstance(group, str) else group


def note_use(group: Any) -> None:
    """NCCL makes a communicator for a group of several ranks when that is first used on the card."""
    group = group or dist.group.WORLD
    if slot.tracing and isinstance(group, dist.ProcessGroup) and group.size() > 1:
        slot.tracing.ranks.groups.setdefault(group.group_name, True)


def is_on_host(group: Any) -> bool:
    """Whether a group was asked for with a backend other than NCCL."""
    group = group or dist.group.WORLD
    is_known = slot.tracing and isinstance(group, dist.ProcessGroup)
    return bool(is_known and current().ranks.groups.get(group.group_name) is False)
