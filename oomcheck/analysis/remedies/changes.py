"""A change to a job, and the changes that any job can make."""

from typing import Any, NamedTuple

from oomcheck.allocator import parse_settings
from oomcheck.analysis.case import Case
from oomcheck.analysis.remedies.savings import Shares
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.gpus import Gpu, expandable_caveat, has_expandable_segments
from oomcheck.units import format_bytes


class Change(NamedTuple):
    action: str
    """An imperative clause that starts in lower case."""
    set: dict[str, Any]
    at_best: Shares = {}  # noqa: RUF012
    keeps_training: bool = True


def combine(*changes: Change) -> Change:
    actions = [change.action for change in changes]
    action = ", and ".join(filter(None, [", ".join(actions[:-1]), actions[-1]]))
    keys = {key: value for change in changes for key, value in change.set.items()}
    return Change(action, keys, keeps_training=all(change.keeps_training for change in changes))


def expandable_segments(case: Case[AnyWorkload]) -> Change | None:
    """The change that turns expandable segments on, or None if they are on or the card has none."""
    text = case.workload.gpu_settings.allocator
    if parse_settings(text).expandable_segments or not has_expandable_segments(case.gpu):
        return None
    options = [option for option in text.split(",") if option.strip() and "expandable_segments" not in option]
    text = ",".join([*options, "expandable_segments:True"])
    return Change(f"set PYTORCH_CUDA_ALLOC_CONF={text}{expandable_caveat(case.gpu)}", {"gpu.allocator": text})


def move_to(case: Case[AnyWorkload], gpu: Gpu) -> Change:
    given = case.workload.gpu_settings
    removed = {f"gpu.{name}": None for name in ("memory", "overhead") if getattr(given, name) is not None}
    action = f"move to the smallest card that is enough: {gpu.name} ({format_bytes(gpu.capacity_bytes)})"
    return Change(action, {"gpu.name": gpu.key, **removed})
