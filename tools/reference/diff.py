"""Shows where oomcheck's allocations and frees differ from the mock GPU's, for a reference case or a zoo job.

Usage: PYTHON -m tools.reference.diff core-mlp-adam | path/to/case.yaml | timm/resnet18

A row is an allocation (+) or a free (-), with the operator and line that made the tensor. Rows with no side are
oomcheck's, and agree with the mock's.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from tools.reference.real.case import Case, case_named
from tools.reference.sequences import Parts
from tools.reference.sequences.alignment import in_standard_order
from tools.reference.sequences.observed import observed_parts
from tools.reference.sequences.peaks import replayed_peaks
from tools.reference.sequences.printing import describe, print_differences, print_peak_difference


def find_case(name: str) -> Case:
    for path in (Path(name), case_named(name)):
        if path.is_file():
            return Case.load(path)
    from tools.zoo import jobs

    found = jobs([name])
    if name not in found:
        raise SystemExit(f"there is no case or zoo job {name!r}; near it: {', '.join(found) or 'nothing'}")
    return Case(found[name], Path.cwd())


def cut_short(case: Case, steps: int | None) -> Case:
    training = case.section("training")
    steps = steps or training.get("max_steps") or 2 * training.get("gradient_accumulation", 1)
    return replace(case, config={**case.config, "training": {**training, "max_steps": steps}})


def print_parts(parts: Parts, least: int) -> None:
    for title, events in parts:
        print(title, *(describe(event) for event in events if abs(event.size) >= least), sep="\n")


def compare(case: Case, expected: Parts, got: Parts, options: argparse.Namespace) -> None:
    seen: set[object] = set()
    for (title, left), (_, right) in zip(expected, got, strict=True):
        print(f"{title}: {len(left)} events on the mock, {len(right)} in oomcheck")
        left, right = (in_standard_order(events, options.least) for events in (left, right))
        print_differences(left, right, most=options.most, context=options.context, seen=seen)
    left, right = ([event for _, events in parts for event in events] for parts in (expected, got))
    peaks = (replayed_peaks(events, case.section("gpu").get("allocator", "")) for events in (left, right))
    for kind, truth, prediction in zip(("allocated", "reserved"), *peaks, strict=True):
        print(f"peak {kind}: mock {truth:,}, oomcheck {prediction:,} ({prediction / truth - 1:+.3%})")
    print_peak_difference(left, right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job")
    parser.add_argument("--least", type=int, default=0, help="leave out tensors of fewer bytes")
    parser.add_argument("--most", type=int, default=3, help="kinds of difference to show for each step")
    parser.add_argument("--context", type=int, default=2, help="events to show before and after a difference")
    parser.add_argument("--steps", type=int, help="the default is two optimizer updates")
    parser.add_argument("--concrete", action="store_true", help="trace without symbols")
    parser.add_argument("--fresh", action="store_true", help="run on the mock again, though a recording is kept")
    parser.add_argument("--show", choices=("mock", "oomcheck"), help="print one side's events instead")
    options = parser.parse_args()
    case = cut_short(find_case(options.job), options.steps)
    if options.show == "mock":
        print_parts(observed_parts(case, fresh=options.fresh), options.least)
        return
    from tools.reference.sequences.predicted import Prediction

    got = Prediction(case, symbolic=not options.concrete).parts()
    if options.show:
        print_parts(got, options.least)
    else:
        compare(case, observed_parts(case, fresh=options.fresh), got, options)


if __name__ == "__main__":
    main()
