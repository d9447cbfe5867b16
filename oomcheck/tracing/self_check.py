"""Decides whether traces can be trusted on a release of torch that the tests have not run on.

Tracing leans on private parts of PyTorch. Each probe runs a few operators whose memory follows from their shapes, at
one batch size, and holds the trace at another against that figure.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from oomcheck import releases
from oomcheck.errors import TraceError
from oomcheck.gpus.gpu import Gpu
from oomcheck.meta.recorder import RecordedAllocation
from oomcheck.meta.symbolic.sizes import node_of
from oomcheck.trace.labels import Category, Phase
from oomcheck.tracing.assemble import peak_and_total_bytes
from oomcheck.tracing.observer import Observer
from oomcheck.tracing.single_pass import Choices, new_tracing, observed_by

OLDEST, NEWEST = releases.OLDEST["torch"], (2, 16)
_TRACED, _HELD, _WIDTH = 6, 4000, 1024
_ROW = 4 * _WIDTH
_SLACK = 1.01


class SelfCheck(NamedTuple):
    what: str
    run: Callable[[Any, Any], None]
    peak: int


def _rows(batch: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.ones(batch, _WIDTH, dtype=dtype, device="cuda", requires_grad=True)


def _autocast(measure: Any, batch: Any) -> None:
    rows, weight = _rows(batch), _rows(_WIDTH)
    functional.linear(rows, weight)
    with measure(), torch.autocast("cuda", torch.float16):
        _first, _second = functional.linear(rows, weight), functional.linear(rows, weight)


def _dropout(measure: Any, batch: Any) -> None:
    rows = _rows(batch)
    with measure():
        functional.dropout(rows, 0.5)


def _backward(measure: Any, batch: Any) -> None:
    rows = _rows(batch)
    total = (rows.sin() + rows.cos()).sum()
    with measure():
        total.backward()


def _attention(measure: Any, batch: Any) -> None:
    heads = _rows(batch).view(1, batch, 16, 64).transpose(1, 2)
    with measure():
        functional.scaled_dot_product_attention(heads, heads, heads)


def _optimizer(measure: Any, batch: Any) -> None:
    weights = [torch.nn.Parameter(_rows(_WIDTH)) for _ in range(4)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    with measure():
        torch.optim.Adam(weights).step()


PROBES = (
    SelfCheck("autocast", _autocast, (3 * _HELD + _WIDTH) * _ROW // 2),
    SelfCheck("dropout", _dropout, _HELD * _ROW * 5 // 4),
    SelfCheck("backward", _backward, 3 * _HELD * _ROW),
    SelfCheck("attention", _attention, _HELD * (_ROW + 16 * 4)),
    SelfCheck("the optimizer", _optimizer, 3 * 4 * _WIDTH * _ROW),
)


def _peak(probe: SelfCheck, gpu: Gpu, symbolic: bool) -> int:
    """The peak of what the probe measures, traced at one batch size and evaluated at the other."""
    observer = Observer(new_tracing(gpu, {"batch": _TRACED}, Choices(symbolic)))
    algebra, recorder, held = observer.tracing.algebra, observer.recorder, {"batch": _HELD}

    @contextmanager
    def measure() -> Iterator[None]:
        recorder.begin()
        observer.enter(Phase.FORWARD)
        yield
        recorder.begin()

    def bytes_of(allocation: RecordedAllocation) -> int:
        size = 0 if allocation.category is Category.WORKSPACE or not allocation.made_in else allocation.request.size
        return size if type(size) is int else node_of(size).evaluate(held)

    with observed_by(observer):
        observer.built({"model": torch.nn.Module()})
        batch = algebra.symbol("batch", _TRACED)
        probe.run(measure, batch.value if symbolic else batch.int_())
    if any(bool(condition.evaluate(held)) != truth for condition, truth in algebra.guards.items()):
        raise ValueError("its sizes do not stay symbolic")
    return peak_and_total_bytes(recorder.programs[1], bytes_of)[0]


def faults(gpu: Gpu, *, symbolic: bool = True) -> list[str]:
    """A clause for each probe that cannot be traced, or takes other memory than it should."""
    found = []
    for probe in PROBES:
        try:
            peak = _peak(probe, gpu, symbolic)
        except Exception as error:
            found.append(f"{probe.what} cannot be traced ({error})")
            continue
        if not probe.peak / _SLACK <= peak <= probe.peak * _SLACK:
            found.append(f"{probe.what} takes {peak:,} bytes in place of {probe.peak:,}")
    return found


def warnings_for(version: tuple[int, ...], gpu: Gpu, *, symbolic: bool = True) -> list[str]:
    """Nothing on a tested release, a warning on another that passes, and TraceError on one that does not."""
    if OLDEST <= version <= NEWEST:
        return []
    name, oldest, newest = (".".join(map(str, each)) for each in (version, OLDEST, NEWEST))
    outside = f"torch {name} is outside the tested range, {oldest} to {newest}"
    if found := faults(gpu, symbolic=symbolic):
        remedy = "Run oomcheck with a torch in that range, or upgrade oomcheck."
        raise TraceError(f"{outside}, and fails the self-check: {'; '.join(found)}.", remedy)
    return [f"{outside}. It passes a self-check, but its kernels may allocate differently."]
