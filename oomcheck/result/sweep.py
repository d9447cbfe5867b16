"""One row of a sweep."""

from dataclasses import dataclass
from typing import Any

from oomcheck.result import Verdict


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
    """Why the verdict is `unknown`, why no batch size was searched for, or the first doubt."""
