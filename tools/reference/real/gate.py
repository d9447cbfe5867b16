"""The true verdict and largest safe batch of a case, by search on the mock GPU."""

from functools import cache
from typing import Any

from tools.reference.real.case import Case
from tools.reference.real.trial import trial


def search_gate(case: Case) -> dict[str, Any]:
    """The batch size found survives at capacity - overhead - margin, and the next one up does not."""
    if "overhead" not in case.config["gpu"]:
        raise SystemExit("a gate case must set gpu.overhead, since the mock GPU has none of its own")
    with_margin = int(case.capacity_mib() - case.margin_mib())

    @cache
    def fits(size: int) -> bool:
        return not trial(case.with_batch_size(size), with_margin)["failure"]

    size = case.config["batch_size"]
    verdict = "fits" if fits(size) else "oom" if trial(case)["failure"] else "tight"
    low, high, stride = size, size, max(size // 8, 1)
    while fits(high):
        low, high, stride = high, high + stride, 2 * stride
    while low and not fits(low):
        low, high, stride = max(low - stride, 0), low, 2 * stride
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return {"verdict": verdict, "max_safe_batch_size": low}
