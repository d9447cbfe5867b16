"""The largest safe batch on several cards, for several values of any keys."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from oomcheck.analysis.describe import fields
from oomcheck.config import Config
from oomcheck.errors import InputError, TraceError
from oomcheck.gpus import other_ranks_of
from oomcheck.result import Result
from oomcheck.result.sweep import SweepRow
from oomcheck.workloads.advisor import Advisor
from oomcheck.workloads.answer import advisor_for
from oomcheck.workloads.study import Study

USUAL_GPUS = ("t4", "rtx-4090", "a100-40gb", "l40s", "h100")


def sweep(study: Study, config: Config, gpus: Sequence[str], vary: Mapping[str, Sequence[Any]]) -> list[SweepRow]:
    """A row for each card and each combination of values. Every config is checked before any is traced."""
    for key, values in vary.items():
        if isinstance(values, str) or not values:
            raise InputError("there are no values to try", "Give a list of one or more.", key=key)
    jobs = []
    for values in product(*vary.values()):
        varied = dict(zip(vary, values, strict=True))
        for name in gpus:
            settings = config.with_overrides(
                {"gpu.name": name, "gpu.memory": None, "gpu.overhead": None, **varied}
            ).settings
            jobs.append((varied, settings, study.gpu(settings.gpu, other_ranks_of(settings.distributed), {})))
    rows = []
    for varied, settings, gpu in jobs:
        study.begin(f"Searching on the {gpu.name}")
        try:
            found = _figures(advisor_for(study, settings))
        except TraceError as error:
            found = {"verdict": "unknown", "reason": error.reason}
        rows.append(SweepRow(gpu.key, gpu.name, gpu.capacity_bytes, varied, **found))
    return rows


def _figures(advisor: Advisor[Any]) -> dict[str, Any]:
    case = advisor.case
    found = advisor.with_batch_limit(Result(case.verdict, ""), buckets=False)
    return {
        "verdict": case.verdict,
        "need_bytes": fields.needed(case) + case.gpu.overhead_bytes,
        "max_safe_batch_size": found.max_safe_batch_size,
        "max_likely_batch_size": found.max_likely_batch_size,
        "max_safe_budget": found.safe_budget and found.safe_budget.max_safe_budget,
        "reason": next(iter([*found.notes, *map(str, [*case.behind_overflow, *case.doubts]), *case.cut_short]), ""),
    }
