"""What the caching allocator was asked for, in order, with the operator and line behind each request."""

import os
import re
from typing import Any, NamedTuple

OPERATOR = re.compile(r"at::_ops::(\w+)::(?:call|redispatch)")
BACKWARD = re.compile(r"torch::autograd::(?:generated::)?(\w+Backward\w*|AccumulateGrad|CopySlices|InputBuffer)::")
ALLOCATORS = ("empty_memory_format", "empty_strided", "resize_")
PLUMBING = re.compile(r"/torch/|/tools/(mockcuda|reference/real|reference/sequences)/|^<")


class Event(NamedTuple):
    """An allocation, or with a negative size the release of the one that has the same number."""

    number: int
    size: int
    stream: int = 0
    operator: str = ""
    line: str = ""


def start_history(*, stacks: bool) -> None:
    """Stacks make a run several times slower."""
    os.environ["TORCH_SYMBOLIZE_MODE"] = "dladdr"
    import torch

    torch.cuda.memory._record_memory_history(context="alloc" if stacks else None, stacks="all")


def event_count() -> int:
    """The length that `history` would have, if it began before the first allocation."""
    import torch

    counts = torch.cuda.memory_stats()
    return counts.get("allocation.all.allocated", 0) + counts.get("allocation.all.freed", 0)


def history() -> list[Event]:
    import torch

    events: list[Event] = []
    live: dict[int, Event] = {}
    streams = {0: 0}
    for entry in torch.cuda.memory._snapshot()["device_traces"][0]:
        if entry["action"] == "alloc":
            stream, frames = streams.setdefault(entry["stream"], len(streams)), entry.get("frames", [])
            live[entry["addr"]] = Event(len(events), entry["size"], stream, _operator(frames), _line(frames))
            events.append(live[entry["addr"]])
        elif entry["action"] == "free_requested":
            events.append(live.pop(entry["addr"])._replace(size=-entry["size"]))
    return events


def _operator(frames: list[dict[str, Any]]) -> str:
    """The chain of calls, outermost first, such as `MmBackward0 > mm > clone > empty_like`."""
    names: list[str] = []
    for frame in reversed(frames):
        match = OPERATOR.search(frame["name"]) or BACKWARD.search(frame["name"])
        if match and match[1] not in names[-1:] and match[1] not in ALLOCATORS:
            names.append(match[1])
    return " > ".join(names)


def _line(frames: list[dict[str, Any]]) -> str:
    own = (frame for frame in frames if frame["filename"].endswith(".py") and not PLUMBING.search(frame["filename"]))
    return next((f"{frame['filename']}:{frame['line']}" for frame in own), "")
