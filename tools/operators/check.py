"""Traces each operator with oomcheck and holds its allocations against the mock GPU's.

Usage: PYTHON -m tools.operators.check [PATTERN...]

A pattern is part of a variant's name, such as `norms/layer:` or `float16:strided`, or a glob.
Exits 1 if a peak differs.
"""

import argparse
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from functools import partial

from oomcheck.config.settings import GpuSettings
from oomcheck.gpus import resolve_gpu
from oomcheck.trace.schedule import StepKind
from tools.mockcuda.forks import ForkFailed, in_fork
from tools.mockcuda.history import Event
from tools.operators import answers
from tools.operators.case import run
from tools.operators.cases import CASES
from tools.reference.sequences.alignment import differences, in_standard_order
from tools.reference.sequences.predicted import Unroller
from tools.reference.sequences.printing import print_differences
from tools.zoo.catalogue import matches


def predict(variants: list[str], verbose: bool) -> answers.Answers:
    """The events of each variant, or why it could not be traced."""
    from tools.operators.tracing import trace_function

    gpu, results = resolve_gpu(GpuSettings(name=answers.CARD)), answers.Answers()
    for variant in variants:
        name, dtype, layout = variant.split(":")
        try:
            trace = trace_function(partial(run, CASES[name], dtype, layout == "contiguous"), gpu)
            results[variant] = Unroller().events(trace, trace.program(StepKind.UPDATE), trace.example)
        except Exception as error:
            if verbose:
                traceback.print_exc()
            results[variant] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return results


def predict_in_fork(variants: list[str], verbose: bool) -> answers.Answers:
    try:
        results = in_fork(partial(predict, variants, verbose), seconds=120)
    except ForkFailed as failure:
        return dict.fromkeys(variants, f"the trace {failure}")
    return {name: rows if isinstance(rows, str) else [Event(*row) for row in rows] for name, rows in results.items()}


def outcome(expected: list[Event], got: list[Event] | str) -> str:
    if isinstance(got, str):
        return "unknown"
    if answers.peak(got) != answers.peak(expected):
        return "under" if answers.peak(got) < answers.peak(expected) else "over"
    return "order" if any(differences(in_standard_order(expected), in_standard_order(got))) else "equal"


def explain(variant: str, expected: list[Event], got: list[Event] | str, options: argparse.Namespace) -> None:
    if isinstance(got, str):
        print(f"  {variant}: {got}")
        return
    truth, prediction = answers.peak(expected), answers.peak(got)
    print(f"  {variant}: peak {prediction:,} against the mock's {truth:,} ({prediction / truth - 1:+.3%})")
    if options.most:
        left, right = in_standard_order(expected), in_standard_order(got)
        print_differences(left, right, most=options.most, context=options.context, seen=set())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--order", action="store_true", help="also show variants whose peak is right and events not")
    parser.add_argument("--all", action="store_true", help="explain each variant that misses, not one for each case")
    parser.add_argument("--most", type=int, default=2, help="kinds of difference to show; 0 for none")
    parser.add_argument("--context", type=int, default=1, help="events to show before and after a difference")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cases: dict[str, dict[str, list[Event]]] = defaultdict(dict)
    for variant, entry in answers.load().items():
        if not isinstance(entry, str) and (not options.patterns or matches(variant, options.patterns)):
            cases[variant.partition(":")[0]][variant] = entry
    if not cases:
        raise SystemExit("no variant matches")
    predict(list(next(iter(cases.values())))[:1], verbose=False)  # imports and patches torch once, for every fork
    totals: Counter[str] = Counter()
    right_cases, accepted = 0, ("equal",) if options.order else ("equal", "order")
    for name, expected in cases.items():
        got = predict_in_fork(list(expected), options.verbose)
        outcomes = {variant: outcome(events, got[variant]) for variant, events in expected.items()}
        totals.update(outcomes.values())
        right_cases += set(outcomes.values()) <= {"equal", "order"}
        if missed := [variant for variant, kind in outcomes.items() if kind not in accepted]:
            print(f"{name}:", ", ".join(f"{variant.partition(':')[2]} {outcomes[variant]}" for variant in missed))
        for variant in missed if options.all else missed[:1]:
            explain(variant, expected[variant], got[variant], options)
    print(
        f"{right_cases} of {len(cases)} cases have the mock GPU's peak in every variant. Of {totals.total()} variants, "
        f"{totals['equal']} agree event for event, {totals['order']} more in their peak; {totals['under']} are under, "
        f"{totals['over']} over and {totals['unknown']} not traced."
    )
    sys.exit(right_cases < len(cases))


if __name__ == "__main__":
    main()
