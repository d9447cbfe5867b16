"""Traces each of OpInfo's operators and holds its allocations against the mock GPU's.

Usage: PYTHON -m tools.operators.opinfo.check [PATTERN...]

An operator is exact if each of its calls has the mock GPU's peak, to the byte, in the forward pass and in backward, and
none meets an operator without a rule. Exits 1 if fewer than 95% are exact.
"""

import argparse
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from oomcheck.config.settings import GpuSettings
from oomcheck.gpus import resolve_gpu
from oomcheck.trace.schedule import StepKind
from tools.mockcuda.history import Event
from tools.operators.answers import CARD, peak
from tools.operators.opinfo import answers, database
from tools.reference.sequences.alignment import in_standard_order
from tools.reference.sequences.predicted import Unroller
from tools.reference.sequences.printing import print_differences
from tools.zoo.catalogue import matches

OUTCOMES = ("exact", "over", "no rule", "unknown", "under")
"""From the best to the worst. `no rule` is a doubt at large sizes, and `unknown` a trace that fails and says so."""


class Comparison(NamedTuple):
    outcome: str
    call: str = ""
    detail: str = ""
    expected: Sequence[Event] = ()
    got: Sequence[Event] = ()


def _compare(label: str, call: database.Call, answer: answers.Answer, verbose: bool) -> Iterator[Comparison]:
    from oomcheck.tracing.dispatch.unruled import NO_RULE
    from tools.operators.tracing import trace_function

    try:
        trace = trace_function(partial(database.run, call), resolve_gpu(GpuSettings(name=CARD)))
    except Exception as error:
        if verbose:
            traceback.print_exc()
        yield Comparison("unknown", label, " ".join(str(error).split())[:160])
        return
    if unruled := [guess for guess in trace.guesses if NO_RULE in guess.what]:
        yield Comparison("no rule", label, str(unruled[0]))
    unroller = Unroller()
    steps = [step for step in trace.schedule if step.kind is StepKind.UPDATE]
    for name, rows, step in zip(("forward", "backward"), (answer.forward, answer.backward), steps, strict=True):
        expected, got = answers.events(rows), unroller.events(trace, trace.programs[step.program], trace.example)
        if excess := peak(got) - peak(expected):
            outcome = "no rule" if unruled else "over" if excess > 0 else "under"
            yield Comparison(outcome, label, f"{name} {excess:+,} of {peak(expected):,} bytes", expected, got)


def misses(calls: database.Calls, recorded: dict[str, answers.Answer], verbose: bool = False) -> list[Comparison]:
    """The calls of an operator that are not exact, the worst first."""
    found = [
        comparison
        for label, answer in recorded.items()
        for comparison in _compare(label, calls[label][0]._replace(scale=answer.scale), answer, verbose)
    ]
    return sorted(found, key=lambda each: (-OUTCOMES.index(each.outcome), -abs(peak(each.got) - peak(each.expected))))


def runnable(patterns: Sequence[str] = ()) -> dict[str, tuple[database.Calls, dict[str, answers.Answer]]]:
    """The calls of each operator that the mock GPU ran, and its answers. Call it before a trace patches torch."""
    infos = database.operators()
    return {
        name: (database.calls(infos[name]), recorded)
        for name, recorded in answers.load().items()
        if not isinstance(recorded, str) and (not patterns or matches(name, patterns))
    }


def _explain(name: str, found: list[Comparison], options: argparse.Namespace) -> None:
    print(f"{name}: {found[0].outcome} in", " ".join(dict.fromkeys(each.call for each in found)), flush=True)
    for each in found[: options.calls]:
        print(f"  {each.call}: {each.detail}")
        if options.most and (each.expected or each.got):
            left, right = in_standard_order(list(each.expected)), in_standard_order(list(each.got))
            print_differences(left, right, most=options.most, context=1, seen=set())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="parts of operators' names, or globs")
    parser.add_argument("--calls", type=int, default=1, help="calls of each operator to explain")
    parser.add_argument("--most", type=int, default=2, help="kinds of difference to show; 0 for none")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    totals: Counter[str] = Counter()
    for name, (calls, recorded) in runnable(options.patterns).items():
        found = misses(calls, recorded, options.verbose)
        totals[found[0].outcome if found else "exact"] += 1
        if found:
            _explain(name, found, options)
    print(f"Of {totals.total()} operators:", ", ".join(f"{totals[outcome]} {outcome}" for outcome in OUTCOMES))
    sys.exit(totals["exact"] < answers.LEAST_EXACT * totals.total())


if __name__ == "__main__":
    main()
