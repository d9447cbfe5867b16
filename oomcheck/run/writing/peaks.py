"""About how much a script's trace needs, without a replay, so that the heaviest of several passes can be kept."""

from collections import Counter
from itertools import accumulate

import numpy as np

from oomcheck.trace.evaluate import Expressions
from oomcheck.trace.format import Action, Certainty, Trace
from oomcheck.trace.script import RehearsedStep

_ROWS_WEIGHED = 4
"""How many of each program's shapes are weighed. The symbols mostly peak together."""


def need_of(trace: Trace) -> tuple[int, int]:
    """About the bytes at the run's peak, and the sum of each kind of step's rise."""
    assert trace.script
    steps, entries = trace.script.steps, (each for each in trace.script.timeline if isinstance(each, RehearsedStep))
    more = [_more_at_large_shapes(trace, number) for number in range(len(steps))]
    peak = max(each.held + steps[each.step].rise + more[each.step].get(each.row, 0) for each in entries)
    return peak, sum(step.rise for step in steps)


def _more_at_large_shapes(trace: Trace, number: int) -> dict[int, int]:
    """For the rows in which the most symbols peak: how far a program rises above what it does in its first row."""
    assert trace.script
    table = np.array(list(trace.script.steps[number].shapes.values()), float)
    leaders = Counter(int(each.argmax()) for each in (np.log1p(table.clip(0)).sum(0), *table))
    rows = [row for row, _ in leaders.most_common(_ROWS_WEIGHED) if row]
    first = own_rise(trace, number) if rows else 0
    return {row: own_rise(trace, number, row) - first for row in rows}


def own_rise(trace: Trace, number: int, row: int = 0) -> int:
    """The most bytes that a program's own tensors take at one of its shapes."""
    assert trace.script
    program = trace.programs[number]
    shape = {name: column[row] for name, column in trace.script.steps[number].shapes.items()}
    nodes = list({tensor.size for tensor in program.tensors})
    values = dict(zip(nodes, Expressions(trace.nodes, nodes).at(shape), strict=True))
    sizes = [0 if tensor.certainty == Certainty.TRIAL else values[tensor.size] for tensor in program.tensors]
    own = ((action, at) for action, at in program.events if action <= Action.FREE)
    return max(accumulate((-sizes[at] if action else sizes[at] for action, at in own), initial=0))
