"""Memory across the run, in few enough points to draw."""

from collections.abc import Sequence

from oomcheck.analysis.case import Case
from oomcheck.analysis.replay.sequence import PeakPoint, Stage
from oomcheck.analysis.replay.size_slots import Lean
from oomcheck.analysis.workload import AnyWorkload, full_room
from oomcheck.result.details import RunPoint

MOST_POINTS = 600


def run_timeline(case: Case[AnyWorkload]) -> list[RunPoint]:
    """The points of the whole run, on a card without limit if the run fails on its own card."""
    return _thinned(case, case.reported.points)


def card_timeline(case: Case[AnyWorkload]) -> list[RunPoint]:
    """The run on its own card, as far as it gets."""
    room, stop = full_room(case.gpu), case.stop
    if stop and case.verdict != "oom":  # it survives with cuDNN's smaller workspaces
        return _thinned(case, case.replayed(case.reported_run, room, Lean.LOW).points)
    if not (stop and stop.where.in_run):
        return _thinned(case, case.replayed(case.reported_run, room).points)
    replays = (case.replayed(sequence, room) for sequence in case.sequences)
    failed = next(replayed for replayed in replays if replayed.stop is stop)
    allocator = failed.memory.allocator
    last = PeakPoint(stop.where, allocator.peak_allocated, allocator.peak_reserved, allocator.retries)
    return [*_thinned(case, failed.points), _point(case, [last])]


def _thinned(case: Case[AnyWorkload], points: Sequence[PeakPoint]) -> list[RunPoint]:
    """Merges neighbouring points until about `MOST_POINTS` are left. The set-up keeps a point of its own."""
    width = -(-(len(points) - 1) // MOST_POINTS) or 1
    groups = [points[:1], *(points[start : start + width] for start in range(1, len(points), width))]
    return [_point(case, group) for group in groups if group]


def _point(case: Case[AnyWorkload], group: Sequence[PeakPoint]) -> RunPoint:
    highest = max(group, key=lambda point: point.allocated)
    where, reserved = highest.where, max(point.reserved for point in group)
    epoch, step = case.run.locate(where)
    index = 0 if where.position is None else where.position + 1
    evaluation = where.kind is Stage.EVALUATION
    return RunPoint(index, epoch or 0, step or 0, highest.allocated, reserved, evaluation, group[-1].releases)
