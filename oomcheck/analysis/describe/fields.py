"""The batches, the failure and the leak of a case, in the terms of a result."""

import numpy as np

from oomcheck.analysis.case import Case, full_room
from oomcheck.analysis.replay.live_tensors import StepRecord
from oomcheck.analysis.replay.sequence import RunPosition, Stop
from oomcheck.analysis.replay.step_peak import Held, StepPeak, buffers, changes_of, peak_phase
from oomcheck.analysis.schedule.batch_table import world_size
from oomcheck.analysis.schedule.trace_coverage import volume
from oomcheck.data import Chance, chance_of_failure
from oomcheck.result import Batch, Buffer, Failure, Leak, Run
from oomcheck.trace.evaluate import Columns, as_columns, dims_of, take
from oomcheck.trace.format import Certainty

_LOSS_BUFFERS = 3
_SMALLEST_LOSS_BUFFER = 2**20


def describe_run(case: Case) -> Run:
    settings, samples, trace = case.settings, case.datasets.training, case.coverage.traces[0].trace
    return Run(
        batch_size=settings.batch_size,
        samples=len(samples) if samples else None,
        epochs=settings.data.epochs if settings.data else 1,
        steps=case.batch_table.run_steps,
        replayed_steps=case.reported_run.training_steps,
        sampler=settings.data.sampler if settings.data else None,
        world_size=world_size(settings),
        precision=settings.training.precision,
        parameters=trace.parameters,
        trainable_parameters=trace.trainable_parameters,
    )


def worst_step(case: Case) -> StepPeak:
    assert case.reported.peak
    return StepPeak(case.reported.memory, case.reported.peak[1])


def worst_batch(case: Case) -> Batch:
    assert case.reported.peak
    return _batch(case, *case.reported.peak, case.reported.allocated)


def worst_possible_batch(case: Case) -> Batch | None:
    found = [(point, record) for point, record in case.reported.other_orders if point.where.batch >= 0]
    if not found:
        return None
    point, record = max(found, key=lambda pair: pair[0].allocated)
    return _batch(case, point.where, record, point.allocated)


def _batch(case: Case, where: RunPosition, record: StepRecord, peak: int) -> Batch:
    epoch, step = case.batch_table.locate(where)
    ids = case.batch_table.sample_ids(where)
    return Batch(epoch, step, where.shape["batch"], _dims(where), peak, peak_phase(record), where.rank, ids)


def _dims(where: RunPosition) -> dict[str, int]:
    return {name: where.shape[name] for name in dims_of(where.shape)}


def needed(case: Case) -> int:
    """The allocated peak of the worst batch in any order. Benchmark trials take what there is, so they do not count."""
    if Certainty.TRIAL in case.certainties:
        return int(case.bound)
    return max([case.reported.allocated, *(point.allocated for point, _ in case.reported.other_orders)])


def loss_workspaces(case: Case) -> list[Buffer]:
    """The largest that the worst step makes, whether or not they are alive at its peak."""
    assert case.reported.peak
    made = (change.held for change in changes_of(case.reported.peak[1]) if change.sign > 0)
    large = (held for held in made if held.tensor.category == "loss" and held.bytes >= _SMALLEST_LOSS_BUFFER)
    return buffers(large, _LOSS_BUFFERS)


def describe_failure(case: Case, stop: Stop) -> Failure:
    where, record, error = stop
    assert record.failed is not None
    tensor = record.prepared.program.tensors[record.failed]
    epoch, step = case.batch_table.locate(where)
    done = 0 if where.kind == "setup" else where.position
    if done is not None and where.kind == "evaluation":
        done += 1
    free = max(case.usable(full_room(case.gpu)) - error.allocated, 0)
    return Failure(
        epoch=epoch,
        step=step,
        phase=tensor.phase,
        module=tensor.module,
        operator=tensor.operator,
        request_bytes=error.request_bytes,
        tensor_bytes=error.requested,
        category=tensor.category,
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
        progress=None if done is None or case.endless else done / case.batch_table.run_steps,
        rank=where.rank,
        sample_ids=case.batch_table.sample_ids(where),
    )


def describe_leak(case: Case, failure: Failure | None) -> Leak | None:
    growth = case.weights.growth[case.batch_table.training.rows].mean() * case.settings.training.gradient_accumulation
    sources = [traced.trace.growth[0] for traced in case.coverage.traces if traced.trace.growth]
    if not (sources and growth):
        return None
    step = failure.steps_done + 1 if failure and failure.steps_done is not None and leak_is_cause(case) else None
    return Leak(round(growth), sources[0].line, sources[0].module, step)


def leak_is_cause(case: Case) -> bool:
    """Whether the failing step would have had room but for what the steps before it left."""
    if not case.stop or not (position := case.stop.where.position):
        return False
    rows = case.batch_table.rows_of(case.stop.where.rank)
    leaked, peak = case.weights.growth[rows[:position]].sum(), case.weights.training[rows[position]]
    room = case.usable(full_room(case.gpu))
    return bool(peak <= room and leaked > (room - peak) / 2)


def failure_chance(case: Case) -> Chance | None:
    """None when the order is fixed, or when it is not a training batch that fails.

    A batch is taken to fail if its peak passes the card, or is as high as that of the batch that failed in the replay.
    """
    data, samples = case.settings.data, case.datasets.training
    if not (data and samples and len(case.batch_table.training.worst_rows)):
        return None
    if case.verdict != "oom" or case.stop is None:
        return Chance(0.0, 0.0, 0)
    if case.stop.where.kind == "setup" or leak_is_cause(case):
        return Chance(1.0, 1.0, 0)
    if case.stop.where.kind == "evaluation":
        return None
    record = case.stop.record
    failed = record.prepared.traced.peaks_over(as_columns([record.shape]), case.scratch(), elastic=False)[0]
    limit = min(case.usable(full_room(case.gpu)) + 1, failed)
    least_volume = volume(case.coverage.shapes)[case.weights.training >= limit].min(initial=np.inf)

    def fails(shapes: Columns) -> np.ndarray:
        failing = volume(shapes) >= least_volume
        for traced in case.coverage.traces:
            if len(rows := np.flatnonzero(traced.holds_over(shapes))):
                failing[rows] = traced.peaks_over(take(shapes, rows), case.scratch(), elastic=False) >= limit
        return failing

    settings = case.settings
    chance = chance_of_failure(
        samples, data, settings.batch_size, fails, world_size(settings), settings.training.max_steps
    )
    seen = 1 / (chance.trials + 1) if case.stop.where.in_run else 0
    return chance._replace(estimate=max(chance.estimate, seen))
