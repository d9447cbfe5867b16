"""Every case by name, such as `attention/causal`."""

from tools.operators.case import Case
from tools.operators.cases import (
    attention,
    elementwise,
    indexing,
    losses,
    matrices,
    norms,
    recurrent,
    reductions,
    spatial,
    uncommon,
)

CASES: dict[str, Case] = {
    f"{family.__name__.rpartition('.')[2]}/{name}": case
    for family in (attention, elementwise, indexing, losses, matrices, norms, recurrent, reductions, spatial, uncommon)
    for name, case in family.CASES.items()
}
