"""The totals of the operator comparison, and the variants that miss."""

import math
import warnings
from collections import Counter, defaultdict

from tools.accuracy import store
from tools.markdown import brief, table

RIGHT = ("equal", "order")
INEXACT = {
    "over": "Too high",
    "no rule": "No rule, so a doubt when large",
    "unknown": "Not traced, so `unknown`",
    "under": "Too low in some call",
}


def run(redo: store.Redo) -> None:
    from tools.operators import answers, check
    from tools.operators.opinfo import check as opinfo

    warnings.simplefilter("ignore")
    cases = defaultdict(dict)
    for variant, events in answers.load().items():
        if not isinstance(events, str):
            cases[variant.partition(":")[0]][variant] = events
    database = opinfo.runnable()
    check.predict(list(next(iter(cases.values())))[:1], verbose=False)  # imports and patches torch once, for every fork

    def measure(name: str) -> store.Entry:
        got, outcomes, misses = check.predict_in_fork(list(cases[name]), verbose=False), Counter(), {}
        for variant, expected in cases[name].items():
            outcomes[kind := check.outcome(expected, found := got[variant])] += 1
            if kind not in RIGHT:
                peaks = brief(found) if isinstance(found, str) else [answers.peak(found), answers.peak(expected)]
                misses[variant.partition(":")[2]] = peaks
        print(f"{'MISS' if misses else 'ok':4} {name}", flush=True)
        return {"outcomes": outcomes, "misses": misses}

    code = store.product_stamp()
    store.update("operators", {name: store.digest(code, str(case)) for name, case in cases.items()}, measure, redo)

    def classify(name: str) -> store.Entry:
        found = opinfo.misses(*database[name])
        sized = [each.detail for each in found if each.expected or each.got]
        return {"outcome": found[0].outcome if found else "exact", "worst": next(iter(sized), "")}

    store.update("opinfo", {name: store.digest(code, str(each[1])) for name, each in database.items()}, classify, redo)


def met() -> bool:
    from tools.operators.opinfo.answers import LEAST_EXACT

    outcomes = [entry["outcome"] for entry in store.load("opinfo").values()]
    return outcomes.count("exact") >= LEAST_EXACT * len(outcomes)


def _database_block() -> str:
    from tools.operators.opinfo import answers

    recorded, names = answers.load(), defaultdict(list)
    for name, entry in store.load("opinfo").items():
        names[entry["outcome"]].append(f"`{name.removeprefix('nn.functional.')}`")
    ran = [entry for entry in recorded.values() if not isinstance(entry, str)]
    rows = [(meaning, str(len(names[kind])), ", ".join(names[kind])) for kind, meaning in INEXACT.items()]
    return (
        f"The mock GPU runs {len(ran)} of the {len(recorded)} operators, in {sum(map(len, ran)):,} calls. "
        f"{len(names['exact'])} of those ({len(names['exact']) / len(ran):.1%}) are exact.\n\n"
        + table(("The others", "Operators", "Names"), rows)
    )


def _worst(misses: dict[str, list[int] | str]) -> str:
    """A miss is oomcheck's peak and the mock GPU's, or why there is no trace."""
    variant = max(misses, key=lambda name: math.inf if isinstance(m := misses[name], str) else abs(m[0] / m[1] - 1))
    if isinstance(miss := misses[variant], str):
        return f"`{variant}`: {miss}"
    return f"`{variant}`: {miss[0] - miss[1]:+,} bytes ({miss[0] / miss[1] - 1:+.2%})"


def blocks() -> dict[str, str]:
    cases = store.load("operators")
    count = sum((Counter(entry["outcomes"]) for entry in cases.values()), Counter[str]())
    misses = [
        (f"`{name}`", f"{len(entry['misses'])} of {sum(entry['outcomes'].values())}", _worst(entry["misses"]))
        for name, entry in cases.items()
        if entry["misses"]
    ]
    text = (
        f"{len(cases) - len(misses)} of {len(cases)} operators and layers have the mock GPU's peak, to the byte, in "
        f"every variant. Of {count.total():,} variants, {count['equal']:,} agree allocation for allocation and "
        f"{count['order']:,} more in their peak; {count['under']} are under, {count['over']} over and "
        f"{count['unknown']} not traced."
    )
    return {
        "operators": f"{text}\n\n{table(('Operator', 'Variants that miss', 'The worst'), misses)}" if misses else text,
        "opinfo": _database_block(),
    }
