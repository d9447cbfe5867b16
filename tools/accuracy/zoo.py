"""The totals of the model zoo, and the models that miss."""

import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

from tools.accuracy import store
from tools.markdown import brief, table
from tools.zoo import answers, totals

LEAST_WITHOUT_DOUBT = 0.97


def run(redo: store.Redo) -> None:
    output = store.ROOT / "build" / f"zoo-{store.product_stamp()}.json"
    if redo == "missing" and store.load("zoo"):
        return
    if redo == "all":
        output.unlink(missing_ok=True)
    subprocess.run([sys.executable, "-m", "tools.zoo.check", "--only", "new", "--output", output], cwd=store.ROOT)
    adopt(output)


def adopt(output: Path) -> None:
    """Takes the results of a run of `tools.zoo.check`."""
    if not (results := answers.load(output)):
        raise SystemExit(f"{output} holds no results of the zoo")
    store.save("zoo", {name: _essentials(result) for name, result in results.items()})


def _essentials(result: store.Entry) -> store.Entry:
    if "unknown" in result:
        return {"unknown": brief(result["unknown"])}
    return {"peak_allocated_bytes": result["peak_allocated_bytes"], "doubts": list(map(brief, result["doubts"]))}


def _outcomes() -> dict[str, str]:
    results = store.load("zoo")
    valid = {name: answer for name, answer in answers.load().items() if answer["status"] != "invalid"}
    return {name: totals.outcome(answer, results.get(name)) for name, answer in valid.items()}


def _targets() -> list[tuple[str, str, str, bool]]:
    known, results = answers.load(), store.load("zoo")
    tried = {name: kind for name, kind in _outcomes().items() if kind != "new"}
    count, judged = Counter(tried.values()), sum(known[name]["status"] == "measured" for name in tried)
    verdicts, close = len(tried) - count["unknown"], count["close"]
    silent = sum(
        kind == "miss" and totals.error(known[name], results[name]) < totals.FAR_UNDER and not results[name]["doubts"]
        for name, kind in tried.items()
    )
    sure = sum(kind != "unknown" and not results[name]["doubts"] for name, kind in tried.items())
    return [
        ("Get a verdict", f"{verdicts} of {len(tried)}", "at least 95%", verdicts >= totals.TARGET * len(tried)),
        ("Get one with no doubt", f"{sure} of {len(tried)}", "at least 97%", sure >= LEAST_WITHOUT_DOUBT * len(tried)),
        ("Within 2% of the mock GPU", f"{close} of {judged}", "at least 95%", close >= totals.TARGET * judged),
        ("Under by more than 5% with no doubt stated", str(silent), "none", not silent),
    ]


def met() -> bool:
    return all(reached for *_, reached in _targets())


def blocks() -> dict[str, str]:
    known, results, outcomes = answers.load(), store.load("zoo"), _outcomes()
    families: dict[str, Counter[str]] = defaultdict(Counter)
    for name in known:
        families[name.partition("/")[0]][outcomes.get(name, "invalid")] += 1
    columns = {"close": "Within 2%", "miss": "Further off", "unjudged": "Not judged", "unknown": "`unknown`"}
    columns |= {"invalid": "Invalid", **({"new": "Not run"} if "new" in outcomes.values() else {})}
    parts = [
        table(("", "Models"), ((what, count) for what, count, *_ in _targets())),
        table(
            ("Family", *columns.values()), ((name, *(row[kind] for kind in columns)) for name, row in families.items())
        ),
    ]
    misses = [
        (f"`{name}`", f"{totals.error(known[name], results[name]):+.1%}", " ".join(results[name]["doubts"]))
        if kind == "miss"
        else (f"`{name}`", "`unknown`", results[name]["unknown"])
        for name, kind in outcomes.items()
        if kind in ("miss", "unknown")
    ]
    return {
        "zoo": "\n\n".join([*parts, table(("Model", "Allocated", "What oomcheck says"), misses)] if misses else parts)
    }
