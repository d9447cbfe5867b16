"""The passes that a job with a long loop takes."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from oomcheck.guesses import REHEARSE_ALL, spot_checked
from oomcheck.trace.evaluate import Expressions
from oomcheck.trace.format import Action, Certainty, Trace
from oomcheck.tracing.branch_search import RunPass
from oomcheck.tracing.long_loops.lengthening import FEWEST_ALIKE, Irregular, RoundCounts, lengthened
from oomcheck.tracing.single_pass import Choices, FailedPass, Pass

_ROUNDS = FEWEST_ALIKE + 5


def with_short_loops(run: RunPass, lengthen: Callable[[Pass, Pass], Pass]) -> RunPass:
    """Wraps `run` so that long loops are traced for a few rounds, in two passes, and then lengthened.

    A job with no long loop takes one pass, as it would anyway. One whose rounds differ runs them all. The second pass
    numbers its rounds up to the loop's true end, so whatever follows that number shows as a difference.
    """
    regular = True

    def run_shortened(choices: Choices) -> Pass | FailedPass:
        nonlocal regular
        if regular:
            first = run(choices._replace(loop_rounds=_ROUNDS))
            if not first.loops.lines:
                return first
            try:
                return _whole(first, run(choices._replace(loop_rounds=_ROUNDS + 1, spread_rounds=True)), lengthen)
            except Irregular:
                pass
        whole = run(choices._replace(loop_rounds=0))
        regular = regular and isinstance(whole, FailedPass)  # a branch that fails a check says nothing of the loop
        return whole

    return run_shortened


def _whole(first: Pass | FailedPass, second: Pass | FailedPass, lengthen: Callable[[Pass, Pass], Pass]) -> Pass:
    """The pass with whole loops that two shortened ones stand for. Raises `Irregular` if they cannot."""
    if not (isinstance(first, Pass) and isinstance(second, Pass)) or first.loops.irregular or second.loops.irregular:
        raise Irregular
    if first.loops.numbers != second.loops.numbers:  # the job has seen how short the loop was
        raise Irregular
    whole = lengthen(first, second)
    for line in first.loops.lines:
        what = f"The first rounds of the loop at {line} and a spread of the rest allocate alike, and stand for all."
        whole.trace.guesses.append(spot_checked(what, REHEARSE_ALL, line=line, key="rehearse"))
    return whole


def lengthen_at_shape(first: Pass, second: Pass) -> Pass:
    """Gives a trace of one shape its whole loops."""
    rounds_run = first.loops.rounds_run
    counts = Expressions(first.trace.nodes, rounds_run).at(first.trace.example)
    skipped = max(count - rounds for count, rounds in zip(counts, rounds_run.values(), strict=True))
    trace, guards = lengthened(
        first.trace, second.trace, [RoundCounts(rounds_run, skipped)] * len(first.trace.programs)
    )
    trace = replace(trace, guards=[*trace.guards, *guards])
    held = peak = total = 0
    for change in _changes(trace):
        held += change
        peak, total = max(peak, held), total + max(change, 0)
    return first._replace(trace=trace, peak_and_total_bytes=(peak, total))


def _changes(trace: Trace) -> Iterator[int]:
    """The bytes that each event takes or gives back at the traced shape."""
    values, kept = Expressions(trace.nodes, range(len(trace.nodes))).at(trace.example), dict[str, int]()
    for program in trace.programs:
        sizes = [0 if tensor.certainty == Certainty.TRIAL else values[tensor.size] for tensor in program.tensors]
        for action, at in program.events:
            if action <= Action.FREE:
                yield -sizes[at] if action else sizes[at]
            elif action == Action.FREE_EARLIER:
                yield -kept.pop(program.earlier[at], 0)
        kept |= {survivor.name: sizes[survivor.tensor] for survivor in program.survivors}
