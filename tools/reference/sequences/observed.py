"""A job's events on the mock GPU. Run as a module, it is the process on the mock that records them."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

from tools.mockcuda.history import Event, event_count, history, start_history
from tools.reference.real.case import UNLIMITED_MIB, Case, cache_folder
from tools.reference.sequences import Parts

TOOLS = Path(__file__).resolve().parents[2]


def observed_parts(case: Case, *, fresh: bool = False) -> Parts:
    """On a card without limit. The recording is kept until the config or a model file beside it changes."""
    request = json.dumps([case.config, str(case.folder)])
    sources = [path.read_text() for path in sorted((TOOLS / "reference").glob("*models.py"))]
    path = cache_folder("oomcheck-mock") / hashlib.sha256("".join([request, *sources]).encode()).hexdigest()[:24]
    if fresh or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [str(TOOLS / "mockcuda" / "run"), sys.executable, "-m", __spec__.name, request, str(path)]
        if subprocess.run(command, cwd=TOOLS.parent).returncode:
            raise SystemExit("the job failed on the mock GPU")
    return [(title, [Event(*row) for row in rows]) for title, rows in json.loads(path.read_text())]


def observe(case: Case) -> Parts:
    case.set_up_mock(UNLIMITED_MIB)
    from tools.reference.real.batches import Sizes
    from tools.reference.real.loop import Run

    starts, position = [("setup", 0)], {"epoch": 0, "step": 0}

    class MarkedRun(Run):
        def step(self, sizes: Sizes, update: bool) -> None:
            starts.append((f"step {position['step']}", event_count()))
            super().step(sizes, update)

        def evaluate(self) -> None:
            starts.append(("evaluation", event_count()))
            super().evaluate()

    start_history(stacks=True)
    run = MarkedRun(case)
    run.train(position)
    events = history()
    stops = [start for _, start in starts[1:]] + [len(events)]
    return [(title, events[start:stop]) for (title, start), stop in zip(starts, stops, strict=True)]


if __name__ == "__main__":
    config, folder = json.loads(sys.argv[1])
    Path(sys.argv[2]).write_text(json.dumps(observe(Case(config, Path(folder)))))
