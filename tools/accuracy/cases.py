"""Every reference case against its answer."""

import sys
from dataclasses import asdict
from pathlib import Path

from tools.accuracy import store
from tools.markdown import table
from tools.reference import judge
from tools.reference.judge import Judgement, family
from tools.reference.real.case import CASES


def paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CASES.glob("*/*.yaml"), key=lambda path: path.stem)}


def measure(name: str) -> store.Entry:
    if missing := judge.missing_lengths(paths()[name]):
        print(f"skip {name}: needs {missing}")
        return {"skipped": missing}
    result = judge.judge(paths()[name], [sys.executable, "-m", "oomcheck"])
    print(f"{'MISS' if result.faults else 'ok':4} {name}", *result.faults, flush=True)
    return {"judgement": asdict(result), "versions": store.versions()}


def run(redo: store.Redo) -> None:
    code = store.product_stamp()
    stamps = {name: store.digest(code, path.read_text(), str(judge.answer(path))) for name, path in paths().items()}
    store.update("cases", stamps, measure, redo)


def judged() -> dict[str, Judgement]:
    entries = store.load("cases").items()
    return {
        name: Judgement(**entry["judgement"]) for name, entry in entries if "judgement" in entry and name in paths()
    }


def met() -> bool:
    within = all(value <= judge.MEDIAN[kind] for kind, value in judge.medians(judged().items()).items())
    return within and not any(result.faults for result in judged().values())


def percent(error: float | None) -> str:
    return "" if error is None else "0" if not error else f"{error:+.2f}%"


def _outcome(result: Judgement) -> str:
    return f"**miss**: {'; '.join(result.faults)}" if result.faults else "ok"


def _tally(results: dict[str, Judgement]) -> str:
    return f"{sum(not result.faults for result in results.values())} of {len(results)} cases are within tolerance."


def _peaks(results: dict[str, Judgement]) -> dict[str, str]:
    rows, answers = [], {name: judge.answer(paths()[name]) for name in results}
    for name, result in results.items():
        errors = (percent(result.errors.get(kind)) for kind in judge.MEDIAN)
        rows.append((f"`{name}`", f"{answers[name]['peak_allocated_bytes'] / 2**20:,.0f}", *errors, _outcome(result)))
    medians = " and ".join(f"{value:.2f}% {kind}" for kind, value in judge.medians(results.items()).items())
    skipped = [f"`{name}` ({entry['skipped']})" for name, entry in store.load("cases").items() if "skipped" in entry]
    text = f"{_tally(results)} The median error is {medians}."
    if skipped:
        text += f" Skipped for want of their length files: {', '.join(skipped)}."
    if unmeasured := len(paths().keys() - store.load("cases").keys()):
        text += f" {unmeasured} cases have not been run."
    return {"mock": text, "each-mock": table(("Case", "Mock GPU, MiB allocated", "Allocated", "Reserved", ""), rows)}


def _real_cards(results: dict[str, Judgement]) -> str:
    rows = []
    for name, result in results.items():
        answer = judge.answer(paths()[name])
        peak, error = f"{answer['peak_allocated_bytes'] / 2**20:,.0f}", percent(result.errors.get("allocated"))
        rows.append((f"`{name}`", peak, error, _outcome(result), answer["source"]))
    worst = max((abs(result.errors.get("allocated", 0)) for result in results.values()), default=0)
    return (
        f"{_tally(results)} The largest error is "
        f"{worst:.2f}%.\n\n{table(('Case', 'Published, MiB allocated', 'Error', '', 'Source'), rows)}"
    )


def _reports(results: dict[str, Judgement]) -> str:
    rows = []
    for name, result in results.items():
        answer = judge.answer(paths()[name])
        rows.append((f"`{name}`", f"`{answer['verdict']}`", f"`{result.verdict}`", _outcome(result), answer["source"]))
    return table(("Case", "Reported", "oomcheck", "", "Source"), rows)


def _searches(results: dict[str, Judgement]) -> str:
    rows = []
    for name, result in results.items():
        answer = judge.answer(paths()[name])
        truth = f"`{answer['verdict']}`, {answer['max_safe_batch_size']}"
        rows.append((f"`{name}`", truth, f"`{result.verdict}`, {result.batch_size}", _outcome(result)))
    return table(("Case", "Mock GPU: verdict, largest safe batch", "oomcheck", ""), rows)


def blocks() -> dict[str, str]:
    def of(*families: str) -> dict[str, Judgement]:
        return {name: result for name, result in judged().items() if family(name) in families}

    libraries = {entry["versions"] for entry in store.load("cases").values() if "versions" in entry}
    return {
        "versions": f"Measured with {'; '.join(sorted(libraries))}.",
        **_peaks(of("core", "speech", "large", "epoch")),
        "searches": _tally(of("gate")),
        "each-search": _searches(of("gate")),
        "cards": _real_cards(of("gpu")),
        "reports": _reports(of("report")),
    }
