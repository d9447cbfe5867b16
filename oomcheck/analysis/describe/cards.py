"""Names the fullest card of a job that uses several."""

from collections.abc import Iterator

from oomcheck.analysis.case import Case
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.units import format_bytes


def cards_note(case: Case[AnyWorkload]) -> Iterator[str]:
    fullest = case.reported_run
    if fullest.card is not None:
        own = (run for run in case.sequences if run.rank == fullest.rank)
        peaks = (f"{format_bytes(case.replayed(run, case.reported_room).allocated)} on cuda:{run.card}" for run in own)
        yield f"The figures are those of the fullest card, cuda:{fullest.card}. Tensors peak at {', '.join(peaks)}."
