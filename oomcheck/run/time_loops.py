"""Gives the steps of a script their whole loops over time, from two passes in which those were ended early."""

from dataclasses import replace

from oomcheck.run.writing.peaks import need_of, own_rise
from oomcheck.trace.evaluate import Expressions
from oomcheck.trace.format import Trace
from oomcheck.trace.script import RehearsedStep, ScriptStep
from oomcheck.trace.symbols import Shape
from oomcheck.tracing.long_loops.lengthening import Irregular, RoundCounts, lengthened
from oomcheck.tracing.single_pass import Pass


def lengthen_steps(first: Pass, second: Pass) -> Pass:
    """The first pass with its loops over time at their whole length.

    Raises `Irregular` unless the two passes ran the same steps in the same order.
    """
    short, script = first.trace, first.trace.script
    assert script
    if _order(short) != _order(second.trace):
        raise Irregular
    # Each step gets room for the longest batch of any loader, so no guard is needed.
    whole, _ = lengthened(short, second.trace, [_counts(short, step) for step in script.steps])
    steps = [
        step._replace(rise=step.rise + own_rise(whole, number) - own_rise(short, number)) if step.short_loops else step
        for number, step in enumerate(script.steps)
    ]
    whole = replace(whole, script=replace(script, steps=steps))
    return first._replace(trace=whole, peak_and_total_bytes=need_of(whole))


def _order(trace: Trace) -> object:
    assert trace.script
    entries = [
        each._replace(held=0, piled=0) if isinstance(each, RehearsedStep) else each for each in trace.script.timeline
    ]
    return entries, [step.shapes for step in trace.script.steps]


def _shapes(step: ScriptStep) -> list[Shape]:
    return [dict(zip(step.shapes, row, strict=True)) for row in zip(*step.shapes.values(), strict=True)]


def _counts(trace: Trace, step: ScriptStep) -> RoundCounts:
    """The rounds that a step's short loops ran, and the most that any batch would need."""
    assert trace.script
    rounds_run = dict(step.short_loops)
    if len(set(rounds_run.values())) < len(step.short_loops):  # their events could not be told apart
        raise Irregular
    shapes, counts = _shapes(step), Expressions(trace.nodes, rounds_run)
    longest = ({name: max(column) for name, column in survey.shapes.items()} for survey in trace.script.surveys)
    shapes += [{**shapes[0], **each} for each in longest]
    return RoundCounts(rounds_run, max((count for shape in shapes for count in counts.at(shape)), default=0))
