"""Names the fullest card of a job that uses several."""

from collections.abc import Iterator

from oomcheck.analysis.case import Case
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.guesses import KEEP_OFF_FIRST_CARD
from oomcheck.units import format_bytes


def cards_note(case: Case[AnyWorkload]) -> Iterator[str]:
    fullest = case.reported_run
    if held := case.gpu.other_ranks_bytes:
        causes = " ".join(
            str(guess) for guess in case.guesses if guess.remedy == KEEP_OFF_FIRST_CARD and not guess.most_bytes
        )
        yield f"The job's other ranks hold {format_bytes(held)} of this card, counted from the start. {causes}"
    if fullest.card is not None:
        own = (run for run in case.sequences if run.rank == fullest.rank)
        peaks = (f"{format_bytes(case.replayed(run, case.reported_room).allocated)} on cuda:{run.card}" for run in own)
        yield f"The figures are those of the fullest card, cuda:{fullest.card}. Tensors peak at {', '.join(peaks)}."
