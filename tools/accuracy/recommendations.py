"""The recommended batch sizes, really run on the mock GPU."""

from tools.accuracy import store
from tools.markdown import table
from tools.reference.check_recommendation import USUAL, Outcome, try_recommendation


def run(redo: store.Redo) -> None:
    paths, code = {path.stem: path for path in USUAL}, store.product_stamp()
    stamps = {name: store.digest(code, path.read_text()) for name, path in paths.items()}
    store.update("recommendations", stamps, lambda name: {"outcome": try_recommendation(paths[name])}, redo)


def _outcomes() -> dict[str, Outcome]:
    return {name: Outcome(*entry["outcome"]) for name, entry in store.load("recommendations").items()}


def met() -> bool:
    return all(outcome.holds for outcome in _outcomes().values())


def blocks() -> dict[str, str]:
    rows = [
        (f"`{name}`", f"{outcome.capacity_mib:,}", outcome, "ok" if outcome.holds else "**miss**")
        for name, outcome in _outcomes().items()
    ]
    held = f"That holds in {sum(outcome.holds for outcome in _outcomes().values())} of {len(rows)} cases."
    return {
        "recommendations": held,
        "each-recommendation": table(("Case", "Capacity less margin, MiB", "On the mock GPU", ""), rows),
    }
