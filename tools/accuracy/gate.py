"""The verdicts of the gate trials against the mock GPU's outcomes."""

from tools.accuracy import store
from tools.markdown import table
from tools.reference import trials
from tools.reference.real.case import Case, case_named
from tools.zoo import answers


def run(redo: store.Redo) -> None:
    jobs, code = answers.load(trials.PATH), store.product_stamp()

    def measure(name: str) -> store.Entry:
        found = trials.run_job(name, jobs[name])
        print(name, *(trial.verdict for trial in found), flush=True)
        return {"trials": [trial if trial.wrong else trial._replace(reason="") for trial in found]}

    store.update("gate", {name: store.digest(code, str(job)) for name, job in jobs.items()}, measure, redo)


def _trials() -> list[trials.Trial]:
    return [trials.Trial(*row) for entry in store.load("gate").values() for row in entry["trials"]]


def met() -> bool:
    return all(figure.met for figure in trials.figures(_trials()))


def blocks() -> dict[str, str]:
    every, jobs = _trials(), answers.load(trials.PATH)
    varying = sum("data" in Case.load(case_named(jobs[trial.job]["case"])).config for trial in every)
    rows = [(f.what, f"{f.times} of {f.of}") for f in trials.figures(every)]
    parts = [
        f"{len(every)} trials of {len(store.load('gate'))} jobs, {varying} of them with variable lengths.",
        table(("oomcheck says", "Trials"), rows),
    ]
    if wrong := [trial for trial in every if trial.wrong]:
        misses = [(f"`{t.job}`", f"{t.capacity_mib:,}", t.truth, f"`{t.verdict}`: {t.reason}") for t in wrong]
        parts.append(table(("Missed job", "Capacity, MiB", "Mock GPU", "oomcheck"), misses))
    return {"gate": "\n\n".join(parts)}
