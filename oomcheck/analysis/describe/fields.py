"""The batches, the failure and the leak of a case, in the terms of a result."""

import math
from collections import Counter

from oomcheck.analysis.case import Case
from oomcheck.analysis.replay.live_tensors import StepRecord
from oomcheck.analysis.replay.sequence import RunPosition, Stage, Stop
from oomcheck.analysis.replay.step_peak import Held, StepPeak, buffers, peak_phase
from oomcheck.analysis.workload import AnyWorkload, full_room
from oomcheck.result import Batch, Buffer, Failure, Leak
from oomcheck.trace.format import Certainty
from oomcheck.trace.labels import Category
from oomcheck.trace.symbols import dims_of

_LOSS_BUFFERS = 3
_SMALLEST_LOSS_BUFFER = 2**20


def worst_step(case: Case[AnyWorkload]) -> StepPeak:
    assert case.reported.peak
    return StepPeak(case.reported.memory, case.reported.peak[1])


def weights_dtype(step_peak: StepPeak) -> str:
    """The dtype that most bytes of the weights have, such as `bfloat16`; "" if none is on the card."""
    sizes: Counter[str] = Counter()
    for held in step_peak.alive:
        if held.tensor.category is Category.PARAMETERS:
            sizes[held.tensor.dtype.removeprefix("torch.")] += held.bytes
    return max(sizes, key=sizes.__getitem__, default="")


def worst_batch(case: Case[AnyWorkload]) -> Batch:
    """The run's own batch with the highest allocated peak."""
    assert case.reported.peak
    where, record = case.reported.peak
    if any(record.shape.get(name) != value for name, value in where.shape.items()):
        # Several batches were rounded up to this shape, and the largest of them has the best claim to its peak.
        steps = (step for step in case.reported_run.steps if step.shape == record.shape and step.where.in_run)
        alike = [step.where for step in steps if step.where.kind is where.kind]
        where = max([where, *alike], key=lambda each: each.shape["batch"] * math.prod(_dims(each).values()))
    return _batch(case, where, record, case.reported.allocated)


def worst_possible_batch(case: Case[AnyWorkload]) -> Batch | None:
    """The heaviest batch that only another order of the data would make, or None."""
    found = [(point, record) for point, record in case.in_other_orders if point.where.batch >= 0]
    if not found:
        return None
    point, record = max(found, key=lambda pair: pair[0].allocated)
    return _batch(case, point.where, record, point.allocated)


def _batch(case: Case[AnyWorkload], where: RunPosition, record: StepRecord, peak: int) -> Batch:
    epoch, step = case.run.locate(where)
    ids = case.run.sample_ids(where)
    return Batch(epoch, step, where.shape["batch"], _dims(where), peak, peak_phase(record).value, where.rank, ids)


def _dims(where: RunPosition) -> dict[str, int]:
    return {name: where.shape[name] for name in dims_of(where.shape)}


def needed(case: Case[AnyWorkload]) -> int:
    """The allocated peak of the worst batch in any order. Benchmark trials take what there is, so they do not count."""
    if Certainty.TRIAL in case.certainties:
        return int(case.run.highest_peak)
    return max([case.reported.allocated, *(point.allocated for point, _ in case.in_other_orders)])


def loss_workspaces(case: Case[AnyWorkload]) -> list[Buffer]:
    """The largest loss buffers that the worst step makes, whether or not they are alive at its peak."""
    assert case.reported.peak
    record = case.reported.peak[1]
    large = (
        Held(size, tensor, record.prepared.traced, record.shape)
        for size, tensor in zip(record.held, record.prepared.program.tensors, strict=True)
        if tensor.category is Category.LOSS and size >= _SMALLEST_LOSS_BUFFER
    )
    return buffers(large, _LOSS_BUFFERS)


def describe_failure(case: Case[AnyWorkload], stop: Stop) -> Failure:
    where, record, error = stop
    assert record.failed is not None
    tensor = record.prepared.program.tensors[record.failed]
    epoch, step = case.run.locate(where)
    done = 0 if where.kind is Stage.SETUP else where.position
    if done is not None and where.kind is Stage.EVALUATION:
        done += 1
    free = max(case.workload.usable(full_room(case.gpu)) - error.allocated, 0)
    return Failure(
        epoch=epoch,
        step=step,
        phase=tensor.phase.value,
        module=tensor.module,
        operator=tensor.operator,
        request_bytes=error.request_bytes,
        tensor_bytes=error.requested,
        category=tensor.category.value,
        line=tensor.line,
        shape=Held(0, tensor, record.prepared.traced, record.shape).dims(),
        dtype=tensor.dtype,
        note=tensor.note,
        allocated_bytes=error.allocated,
        reserved_bytes=error.reserved,
        free_bytes=free,
        fragmentation=free >= max(error.requested, error.request_bytes),
        batch_size=where.shape["batch"],
        dims=_dims(where),
        steps_done=done,
        progress=None if done is None or case.run.endless else done / case.run.steps,
        rank=where.rank,
        sample_ids=case.run.sample_ids(where),
    )


def describe_leak(case: Case[AnyWorkload], failure: Failure | None) -> Leak | None:
    growth, sources = case.run.growth_per_update, case.run.leaks
    if not (sources and growth):
        return None
    step = failure.steps_done + 1 if failure and failure.steps_done is not None and leak_is_cause(case) else None
    return Leak(round(growth), sources[0].line, sources[0].module, step)


def leak_is_cause(case: Case[AnyWorkload]) -> bool:
    """Whether the failing step would have had room but for what the steps before it left."""
    if not case.stop or not case.stop.where.position:
        return False
    leaked, peak = case.run.leaked_and_peak(case.stop.where)
    room = case.workload.usable(full_room(case.gpu))
    return bool(peak <= room and leaked > (room - peak) / 2)
