"""The worst step in the layout of `torch.cuda.memory._snapshot()`, which PyTorch's memory viewer opens."""

from typing import Any

from oomcheck.allocator import Block, CachingAllocator
from oomcheck.analysis.case import Case
from oomcheck.analysis.replay.live_tensors import LiveTensors
from oomcheck.analysis.replay.sequence import replay
from oomcheck.analysis.replay.step_peak import changes_of
from oomcheck.analysis.workload import AnyWorkload, full_room
from oomcheck.trace.format import Allocation


class _Logging(CachingAllocator):
    """An allocator that writes each of its actions to `log`, unless that is None."""

    __slots__ = ("log",)
    log: list[dict[str, Any]] | None

    def note(self, action: str, address: int, size: int, stream: int) -> None:
        if self.log is not None:
            self.log.append({"action": action, "addr": address, "size": size, "stream": stream, "frames": []})

    def malloc(self, size: int, stream: int = 0) -> Block:
        block = super().malloc(size, stream)
        self.note("alloc", block.address, size, stream)
        return block

    def free(self, block: Block) -> None:
        for action in ("free_requested", "free_completed") if self.log is not None else ():
            self.note(action, block.address, block.requested, block.pool.stream)
        super().free(block)


def snapshot(case: Case[AnyWorkload]) -> dict[str, Any]:
    """The worst step's events, and the segments as it leaves them. After `oom`, on a card without limit."""
    assert case.reported.peak
    where, steps = case.reported.peak[0], case.reported_run.steps
    last = next(index for index, step in enumerate(steps) if step.where is where)
    allocator = _Logging(case.reported_room, case.memory(None).allocator.settings, case.gpu.capacity_bytes)
    allocator.log, allocator.listener = None, allocator.note
    memory = LiveTensors(allocator, full_room(case.gpu))
    replay(steps[:last], memory, case.workload.scratch())
    frames = {resident.block.address: _frames(resident.tensor) for resident in memory.residents() if resident.block}
    allocator.log = []
    replay(steps[last : last + 1], memory, case.workload.scratch())

    assert memory.latest
    made = [change.held.tensor for change in changes_of(memory.latest) if change.sign > 0]
    allocations = [entry for entry in allocator.log if entry["action"] == "alloc"]
    for entry, tensor in zip(reversed(allocations), reversed(made), strict=False):  # what was leaked comes first
        entry["frames"] = _frames(tensor)
    for time, entry in enumerate(allocator.log):
        if entry["action"] == "alloc":
            frames[entry["addr"]] = entry["frames"]
        elif entry["action"].startswith("free"):
            entry["frames"] = frames.get(entry["addr"], [])
        entry["time_us"] = time
    segments = allocator.segments()
    for block in (block for segment in segments for block in segment["blocks"] if block["state"] != "inactive"):
        block["frames"] = frames.get(block["address"], [])
    return {"segments": segments, "device_traces": [allocator.log]}


def _frames(tensor: Allocation) -> list[dict[str, Any]]:
    file, _, line = tensor.line.rpartition(":")
    where = {"filename": file or "oomcheck", "line": int(line) if line.isdigit() else 0}
    names = (tensor.operator, tensor.module or "model", f"{tensor.category}, {tensor.phase}")
    return [{**where, "name": name} for name in names]
