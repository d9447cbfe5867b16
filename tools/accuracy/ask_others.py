"""Stores the other tools' estimates. Usage: tools/mockcuda/run PYTHON -m tools.accuracy.ask_others REDO"""

import sys
from functools import partial
from typing import cast

from tools.accuracy import cases, others, store
from tools.accuracy.estimators import ESTIMATORS, CannotExpress
from tools.markdown import brief
from tools.mockcuda.forks import ForkFailed, in_fork
from tools.reference.real.case import UNLIMITED_MIB, Case
from tools.zoo.preload import preload

MOST_SECONDS = 300


def ask(tool: str, case: Case) -> list[int] | str:
    case.set_up_mock(UNLIMITED_MIB)
    try:
        return ESTIMATORS[tool](case)
    except CannotExpress as reason:
        return str(reason)


def measure(name: str) -> store.Entry:
    case, entry = Case.load(cases.paths()[name]), {}
    if missing := case.missing_files():
        return {"skipped": missing[0].name}
    for tool in ESTIMATORS:
        try:
            entry[tool] = in_fork(partial(ask, tool, case), seconds=MOST_SECONDS, quiet=True)
        except ForkFailed as failure:
            entry[tool] = brief(str(failure), 90)
    print(name, entry, flush=True)
    return {**entry, "versions": store.versions(others.PACKAGES)}


def main() -> None:
    paths = others.plain_jobs()
    Case.load(next(iter(paths.values()))).set_up_mock(UNLIMITED_MIB)
    preload("peft", "accelerate.commands.estimate", "torch_preflight.vram")
    code = store.code_stamp("benchmarks/memtracker.py", "tools/accuracy/estimators.py", "tools/reference/*models.py")
    stamps = {
        name: store.digest(code, store.versions(others.PACKAGES), path.read_text()) for name, path in paths.items()
    }
    store.update("others", stamps, measure, cast(store.Redo, sys.argv[1]))


if __name__ == "__main__":
    main()
