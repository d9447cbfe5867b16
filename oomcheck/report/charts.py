"""The three pictures of a result: the run, the worst step and the lengths."""

from itertools import groupby, pairwise

from oomcheck.report.markup import Markup
from oomcheck.report.plot import Plot
from oomcheck.result import Result
from oomcheck.result.details import Details, Histogram, RunPoint, StepTimeline
from oomcheck.units import counted
from oomcheck.units import format_bytes as size

_HEADROOM = 1.15
_NARROWEST_PHASE = 0.12


def run_chart(result: Result, details: Details) -> Markup:
    """The chart of the run on the real card. Past a failure, a dashed line shows what its tensors would need."""
    capacity, overhead = result.capacity_bytes or 0, result.overhead_bytes or 0
    points, failure = details.card_timeline, result.failure
    fails_here = failure is not None and failure.epoch is not None
    end = points[-1].index
    later = [point for point in details.run_timeline if point.index >= end] if fails_here else []
    allocated = [(point.index, point.allocated_bytes + overhead) for point in points]
    reserved = [(point.index, point.reserved_bytes + overhead) for point in points]
    needed = [(point.index, point.allocated_bytes + overhead) for point in later]
    last = max(index for index, _ in allocated + needed)
    plot = Plot(0, last, max(capacity, *(height for _, height in reserved + needed)) * _HEADROOM)
    for series, below, style in ((reserved, allocated, "reserved"), (allocated, [(0, 0), (end, 0)], "allocated")):
        plot.area([*series, *reversed(below)], f"{style} wash", style)
        plot.line(series, style)
    legend = [("allocated", "allocated"), ("reserved", "reserved")]
    if needed:
        plot.line([allocated[-1], *needed], "unsafe needed")
        legend.append(("unsafe", "would be needed"))
    if overhead:
        plot.box(0, last, overhead, "other", f"{size(overhead)} outside PyTorch")
        legend.append(("other", "outside PyTorch"))
    for before, point in pairwise(points):
        where = f"Epoch {point.epoch:,}, {'evaluation after ' if point.evaluation else ''}step {point.step:,}"
        figures = f"{size(point.allocated_bytes)} allocated, {size(point.reserved_bytes)} reserved"
        released = point.releases > before.releases
        remark = ", cache given back" if released else ""
        plot.box(before.index, point.index, None, "hover", f"{where}: {figures}{remark}")
        if released:
            plot.mark(point.index, "", "release")
    if any(point.releases > before.releases for before, point in pairwise(points)):
        legend.append(("release", "cache given back"))
    plot.bytes_up()
    plot.count_across()
    plot.level(capacity, f"capacity {size(capacity)}", "limit")
    if failure and fails_here:
        epoch = f"epoch {failure.epoch:,}, " if result.run and result.run.epochs > 1 else ""
        plot.mark(end, f"fails at {epoch}step {failure.step:,}" if failure.epoch else "fails in set-up", "stop")
    return plot.figure("Memory across the run", legend, "training step", _run_caption(result, points))


def _run_caption(result: Result, points: list[RunPoint]) -> str:
    sentences = []
    if releases := points[-1].releases:
        sentences.append(f"The card fills {counted(releases, 'time')}, and PyTorch gives its cache back to make room.")
    if result.failure and result.failure.epoch is None:
        sentences.append("This order of the data survives. Another can make a batch that does not.")
    return " ".join(sentences)


def step_chart(timeline: StepTimeline) -> Markup:
    """The chart of the worst step's memory, stacked by category."""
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
    """The histogram of a dim's lengths, with the safe length marked."""
    edges, tallest = histogram.edges, max(histogram.counts)
    safe = result.safe_length if result.safe_length and result.safe_length.dim == histogram.dim else None
    limit = safe.length if safe and safe.samples_above else None
    plot = Plot(edges[0], edges[-1], tallest * _HEADROOM)
    for (low, high), count in zip(pairwise(edges), histogram.counts, strict=True):
        if count:  # a lone long sample matters most, so no bar is too low to see
            style = "bar unsafe" if limit is not None and high - 1 > limit else "bar allocated"
            title = f"{low:,} to {high - 1:,}: {counted(count, histogram.unit)}"
            plot.box(low, high, max(count, tallest * 0.015), style, title)
    plot.count_up()
    plot.count_across()
    legend = [("allocated", counted(sum(histogram.counts), histogram.unit))]
    if safe and limit is not None:
        plot.mark(max(limit + 1, edges[0]), f"safe up to {limit:,}" if limit else "no length is safe", "stop")
        legend = [("allocated", "safe"), ("unsafe", f"{counted(safe.samples_above, 'sample')} above the limit")]
    title = f"Batches by {histogram.dim}" if histogram.unit == "batch" else f"Lengths in {histogram.dim}"
    return plot.figure(title, legend, histogram.dim)
