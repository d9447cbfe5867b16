"""Runs the operators on the mock GPU and updates answers.json.gz.

Usage: tools/mockcuda/run PYTHON -m tools.operators.record [PATTERN...]
"""

import argparse
import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path

from tools.mockcuda.forks import ForkFailed, in_fork
from tools.mockcuda.history import Event, event_count, history, start_history
from tools.operators import answers
from tools.reference.real.case import Case
from tools.zoo.catalogue import matches

_IS_USUAL = answers.RELEASE == answers.USUAL_RELEASE
_IN_ONE_FORK = 1 if _IS_USUAL else 40
"""Starting CUDA takes longer than the two variants of a case that other releases record."""


def measure_variants(names: list[str], every: bool) -> answers.Answers:
    """Without `every`, only the variants that the tests run."""
    from tools.mockcuda.values import true_values
    from tools.operators.case import DTYPES, run
    from tools.operators.cases import CASES

    spans: dict[str, slice] = {}
    refused: answers.Answers = {}

    @contextmanager
    def measure(variant: str) -> Iterator[None]:
        start = event_count()
        yield
        spans[variant] = slice(start, event_count())

    start_history(stacks=_IS_USUAL)
    for name, dtype, contiguous in product(names, DTYPES, (True, False)):
        variant = answers.variant_name(name, dtype, contiguous)
        if not every and not variant.endswith(answers.TESTED):
            continue
        gc.collect()
        try:
            with true_values() if CASES[name].true_values else nullcontext():
                run(CASES[name], dtype, contiguous, partial(measure, variant))
        except RuntimeError as error:
            refused[variant] = " ".join(str(error).split())[:120]
    events = history()
    return refused | {
        variant: [event for event in events[span] if event.number >= span.start] for variant, span in spans.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="parts of case names, or globs")
    patterns = parser.parse_args().patterns
    Case({"gpu": {"name": answers.CARD}}, Path.cwd()).set_up_mock()
    from tools.operators.cases import CASES

    gc.freeze()
    known = answers.load() if patterns and answers.PATH.exists() else {}
    chosen = [name for name in CASES if not patterns or matches(name, patterns)]
    for start in range(0, len(chosen), _IN_ONE_FORK):
        names = chosen[start : start + _IN_ONE_FORK]
        try:
            variants = in_fork(partial(measure_variants, names, every=_IS_USUAL), seconds=120)
        except ForkFailed as failure:
            print(f"{', '.join(names)}: the run on the mock GPU {failure}")
            continue
        for variant, entry in variants.items():
            known[variant] = entry if isinstance(entry, str) else [Event(*row) for row in entry]
            if isinstance(entry, str):
                print(f"{variant}: {entry}", flush=True)
    answers.save(known)
    print(f"{sum(not isinstance(entry, str) for entry in known.values())} of {len(known)} variants are recorded")


if __name__ == "__main__":
    main()
