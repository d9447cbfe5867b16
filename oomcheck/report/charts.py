"""The three pictures of a result: the run, the worst step and the lengths."""

from itertools import groupby, pairwise

from oomcheck.report.markup import Markup
from oomcheck.report.plot import Plot
from oomcheck.report.wording import counted
from oomcheck.result import Result
from oomcheck.result.details import Histogram, RunPoint, StepTimeline
from oomcheck.units import format_bytes as size

_HEADROOM = 1.15
_MOST_ABOVE_ROOM = 2
"""Without a limit the cache can grow to many times the card, which would flatten all that matters."""
_NARROWEST_PHASE = 0.12


def run_chart(result: Result, points: list[RunPoint]) -> Markup:
    capacity, overhead = result.capacity_bytes or 0, result.overhead_bytes or 0
    allocated = [(point.index, point.allocated_bytes + overhead) for point in points]
    reserved = [(point.index, point.reserved_bytes + overhead) for point in points]
    needed, cached = max(capacity, *(y for _, y in allocated)), max(y for _, y in reserved)
    top = max(needed, min(cached, needed * _MOST_ABOVE_ROOM / _HEADROOM)) * _HEADROOM
    failure = result.failure
    failing = None if not failure or failure.steps_done is None else failure.steps_done + (failure.epoch != 0)
    if failure and failing and failure.phase == "evaluation":
        failing -= 1
    last = points[-1].index
    plot = Plot(0, max(last, failing or 0), top)
    floor = [(0, 0), (last, 0)]
    for series, below, style in ((reserved, allocated, "reserved"), (allocated, floor, "allocated")):
        plot.area([*series, *reversed(below)], f"{style} wash", style)
        plot.line(series, style)
    legend = [("allocated", "allocated"), ("reserved", "reserved")]
    if overhead:
        plot.box(0, last, overhead, "other", f"{size(overhead)} outside PyTorch")
        legend.append(("other", "outside PyTorch"))
    for before, point in pairwise(points):
        where = f"Epoch {point.epoch:,}, {'evaluation after ' * point.evaluation}step {point.step:,}"
        figures = f"{size(point.allocated_bytes)} allocated, {size(point.reserved_bytes)} reserved"
        plot.box(before.index, point.index, None, "hover", f"{where}: {figures}")
    plot.bytes_up()
    plot.count_across()
    plot.level(capacity, f"capacity {size(capacity)}", "limit")
    if failure and failing is not None:
        epoch = f"epoch {failure.epoch:,}, " if result.run and result.run.epochs > 1 else ""
        plot.mark(failing, f"fails at {epoch}step {failure.step:,}" if failure.epoch else "fails in set-up", "stop")
    caption = "As on a card without limit. A real card gives cached memory back before it fails." * bool(failure)
    caption += f" Reserved goes on to {size(cached)}." * (cached > top)
    return plot.figure("Memory across the run", legend, "training step", caption)


def step_chart(timeline: StepTimeline) -> Markup:
    events = timeline.events
    layers = {name: sizes for name, sizes in timeline.categories.items() if any(sizes)}
    totals = [sum(column) for column in zip(*timeline.categories.values(), strict=True)]
    plot = Plot(events[0], events[-1], max(totals) * _HEADROOM)
    below = [0] * len(events)
    for name, sizes in layers.items():
        above = [low + held for low, held in zip(below, sizes, strict=True)]
        outline = [*zip(events, above, strict=True), *zip(events[::-1], below[::-1], strict=True)]
        plot.area(outline, name, f"{name}: up to {size(max(sizes))}")
        below = above
    plot.bytes_up()
    for phase, group in groupby(zip(events, timeline.phases, strict=True), key=lambda pair: pair[1]):
        span = [event for event, _ in group]
        if span[-1] - span[0] >= (events[-1] - events[0]) * _NARROWEST_PHASE:
            plot.mark(span[0], phase, "phase")
    plot.mark(events[totals.index(max(totals))], f"peak {size(max(totals))}", "peak")
    return plot.figure("The worst step", [(name, name) for name in layers], "allocations and frees, in order")


def length_chart(result: Result, histogram: Histogram) -> Markup:
    edges, tallest = histogram.edges, max(histogram.counts)
    safe = result.safe_length if result.safe_length and result.safe_length.dim == histogram.dim else None
    limit = safe.length if safe and safe.samples_above else None
    plot = Plot(edges[0], edges[-1], tallest * _HEADROOM)
    for (low, high), count in zip(pairwise(edges), histogram.counts, strict=True):
        if count:  # a lone long sample matters most, so no bar is too low to see
            style = "bar unsafe" if limit is not None and high - 1 > limit else "bar allocated"
            title = f"{low:,} to {high - 1:,}: {counted(count, 'sample')}"
            plot.box(low, high, max(count, tallest * 0.015), style, title)
    plot.count_up()
    plot.count_across()
    legend = [("allocated", "samples")]
    if safe and limit is not None:
        plot.mark(max(limit + 1, edges[0]), f"safe up to {limit:,}" if limit else "no length is safe", "stop")
        legend = [("allocated", "safe"), ("unsafe", f"{counted(safe.samples_above, 'sample')} above the limit")]
    return plot.figure(f"Lengths in {histogram.dim}", legend, histogram.dim)
