"""The largest safe batch on several cards, for several values of any keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from oomcheck.analysis.case import Case
from oomcheck.analysis.describe import fields
from oomcheck.analysis.search import limits
from oomcheck.analysis.study import Study
from oomcheck.config import Config
from oomcheck.data import is_dynamic
from oomcheck.errors import InputError, TraceError
from oomcheck.result import Verdict

USUAL_GPUS = ("t4", "rtx-4090", "a100-40gb", "l40s", "h100")


@dataclass(frozen=True)
class SweepRow:
    gpu: str
    """The key of the card."""
    gpu_name: str
    capacity_bytes: int
    set: dict[str, Any]
    """The values of the keys that are varied."""
    verdict: Verdict
    """At the config's own batch size."""
    need_bytes: int | None = None
    max_safe_batch_size: int | None = None
    """None after `unknown`, and for a dynamic sampler."""
    max_likely_batch_size: int | None = None
    """Where doubts keep every batch size from `fits`: the largest that would fit but for them."""
    max_safe_budget: float | None = None
    """For a dynamic sampler."""
    reason: str = ""
    """Why the verdict is `unknown`, or the first doubt."""


def sweep(study: Study, config: Config, gpus: Sequence[str], vary: Mapping[str, Sequence[Any]]) -> list[SweepRow]:
    """A row for each card and each combination of values. Every config is checked before any is traced."""
    for key, values in vary.items():
        if isinstance(values, str) or not values:
            raise InputError("there are no values to try", "Give a list of one or more.", key=key)
    plans = []
    for values in product(*vary.values()):
        varied = dict(zip(vary, values, strict=True))
        for name in gpus:
            settings = config.with_overrides(
                {"gpu.name": name, "gpu.memory": None, "gpu.overhead": None, **varied}
            ).settings
            plans.append((varied, settings, study.gpu(settings)))
    rows = []
    for varied, settings, gpu in plans:
        study.begin(f"Searching on the {gpu.name}")
        try:
            found = _figures(study, study.case(settings))
        except TraceError as error:
            found = {"verdict": "unknown", "reason": error.reason}
        rows.append(SweepRow(gpu.key, gpu.name, gpu.capacity_bytes, varied, **found))
    return rows


def _figures(study: Study, case: Case) -> dict[str, Any]:
    found: dict[str, Any] = {"verdict": case.verdict, "need_bytes": fields.needed(case) + case.gpu.overhead_bytes}
    if is_dynamic(case.settings.data):
        found["max_safe_budget"] = limits.largest_budget(study, case, buckets=False).max_safe_budget
    elif case.doubts:
        found |= {"max_safe_batch_size": 0, "max_likely_batch_size": limits.largest_batch(study, case)}
    else:
        found["max_safe_batch_size"] = limits.largest_batch(study, case)
    return {**found, "reason": next(iter(case.doubts), "")}
