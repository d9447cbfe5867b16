"""Holds oomcheck's results for the zoo against the mock GPU's answers and the targets."""

from collections import Counter, defaultdict
from typing import Any

from tabulate import tabulate

Entry = dict[str, Any]

OUTCOMES = ("close", "miss", "unjudged", "unknown", "new")
TOLERANCE, FAR_UNDER, TARGET = 0.02, -0.05, 0.95


def error(answer: Entry, result: Entry, kind: str = "allocated") -> float:
    return result[f"peak_{kind}_bytes"] / answer[f"peak_{kind}_bytes"] - 1


def outcome(answer: Entry, result: Entry | None) -> str:
    if result is None:
        return "new"
    if "unknown" in result:
        return "unknown"
    if answer.get("status") != "measured":
        return "unjudged"
    return "close" if abs(error(answer, result)) <= TOLERANCE else "miss"


def describe(answer: Entry, result: Entry) -> str:
    kind = outcome(answer, result)
    if kind == "unknown":
        return f"unknown: {result['unknown']}"
    figures = (
        ""
        if kind == "unjudged"
        else f" {error(answer, result):+.2%}, reserved {error(answer, result, 'reserved'):+.2%}"
    )
    pinned = f"; pinned {', '.join(result['pinned'])}" if result["pinned"] else ""
    return "; ".join((kind + figures + pinned, *result["doubts"]))


def report(known: dict[str, Entry], results: dict[str, Entry]) -> bool:
    """Prints the misses, the unknowns and the totals, and says whether the targets are met."""
    valid = {name: answer for name, answer in known.items() if answer["status"] != "invalid"}
    outcomes = {name: outcome(answer, results.get(name)) for name, answer in valid.items()}
    misses = {name: error(known[name], results[name]) for name, kind in outcomes.items() if kind == "miss"}
    for name in sorted(misses, key=misses.__getitem__):
        print(f"{name:45} {describe(known[name], results[name])}")
    _print_unknowns({name: results[name]["unknown"] for name, kind in outcomes.items() if kind == "unknown"})
    families: dict[str, Counter[str]] = defaultdict(Counter)
    for name in known:
        families[name.partition("/")[0]][outcomes.get(name, "invalid")] += 1
    families["all"] = total = sum(families.values(), Counter())
    columns = (*OUTCOMES, "invalid")
    print(tabulate([(name, *(row[kind] for kind in columns)) for name, row in families.items()], ("", *columns)))
    tried = len(valid) - total["new"]
    judged = sum(valid[name]["status"] == "measured" for name, kind in outcomes.items() if kind != "new")
    silent = [name for name, miss in misses.items() if miss < FAR_UNDER and not results[name]["doubts"]]
    print(
        f"{tried - total['unknown']} of {tried} get a verdict; {total['close']} of the {judged} that the mock GPU can "
        f"judge are within {TOLERANCE:.0%}; {len(silent)} are under by more than {-FAR_UNDER:.0%} with no doubt stated"
    )
    return tried - total["unknown"] >= TARGET * tried > 0 and total["close"] >= TARGET * judged and not silent


def _print_unknowns(reasons: dict[str, str]) -> None:
    names: dict[str, list[str]] = defaultdict(list)
    for name, reason in reasons.items():
        names[reason[:70]].append(name)
    for alike in sorted(names.values(), key=len, reverse=True):
        print(f"{len(alike)} unknown: {reasons[alike[0]]}\n    {' '.join(alike)}")
