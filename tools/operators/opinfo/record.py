"""Runs OpInfo's operators on the mock GPU and updates answers.json.gz.

Usage: tools/mockcuda/run PYTHON -m tools.operators.opinfo.record [PATTERN...]
"""

import argparse
import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tools.mockcuda import is_mock
from tools.mockcuda.forks import ForkFailed, in_fork
from tools.mockcuda.history import event_count, history, start_history
from tools.operators.answers import CARD
from tools.operators.opinfo import answers
from tools.reference.real.case import Case
from tools.zoo.catalogue import matches

_IN_ONE_FORK = 16


def _spans(call: Any) -> list[slice]:
    """Where the two passes of a call lie in the allocator's history."""
    import torch

    from tools.operators.opinfo.database import run

    spans: list[slice] = []

    @contextmanager
    def measure() -> Iterator[None]:
        start = event_count()
        yield
        spans.append(slice(start, event_count()))

    torch.cuda.empty_cache()  # so that a value which no kernel wrote reads the same in every run
    run(call, measure)
    return spans


def _measure(infos: dict[str, Any]) -> answers.Answers:
    from tools.operators.opinfo.database import calls

    start_history(stacks=True)
    measured: dict[str, dict[str, tuple[int, list[slice]]]] = {name: {} for name in infos}
    reasons = dict.fromkeys(infos, "it has no sample of dense tensors")
    for name, info in infos.items():
        try:
            found = calls(info)
        except Exception as error:
            found, reasons[name] = {}, f"its samples need a GPU ({type(error).__name__})"
        for label, attempts in found.items():
            for call in attempts:
                try:
                    measured[name][label] = call.scale, _spans(call)
                    break
                except Exception as error:
                    reasons[name] = " ".join(str(error).split())[:100]
    rows = [(event.size, event.operator if event.size > 0 else "") for event in history()]
    return {
        name: {label: answers.Answer(scale, *(rows[span] for span in spans)) for label, (scale, spans) in entry.items()}
        or reasons[name]
        for name, entry in measured.items()
    }


def measure_apart(infos: dict[str, Any]) -> answers.Answers:
    """A library that is not mocked may crash the process. Each operator then gets one of its own."""
    try:
        return in_fork(partial(_measure, infos), seconds=20 if is_mock() else 120, quiet=True)
    except ForkFailed as failure:
        if len(infos) == 1:
            return dict.fromkeys(infos, f"the run {failure}")
    return {name: measure_apart({name: info})[name] for name, info in infos.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="parts of operators' names, or globs")
    patterns = parser.parse_args().patterns
    warnings.simplefilter("ignore")
    Case({"gpu": {"name": CARD}}, Path.cwd()).set_up_mock()
    del os.environ["PYTORCH_CUDA_ALLOC_CONF"]  # PyTorch's test helpers cannot parse an empty one
    import torch

    from tools.operators.opinfo.database import operators

    torch.set_num_threads(1)
    chosen = [(name, info) for name, info in operators().items() if not patterns or matches(name, patterns)]
    gc.freeze()
    known = answers.load() if patterns else {}
    for start in range(0, len(chosen), _IN_ONE_FORK):
        measured = measure_apart(dict(chosen[start : start + _IN_ONE_FORK]))
        known |= measured
        for name, entry in measured.items():
            print(f"{name}: {entry if isinstance(entry, str) else f'{len(entry)} calls'}", flush=True)
    answers.save(known)


if __name__ == "__main__":
    main()
