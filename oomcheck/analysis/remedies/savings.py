"""The worst step split by what each remedy could shrink, to tell beforehand which ones are not worth a trace."""

from collections.abc import Mapping

import numpy as np

from oomcheck.analysis.case import Case
from oomcheck.analysis.replay.step_peak import Held, StepPeak
from oomcheck.trace.evaluate import shape_at

PARTS = ("state", "optimizer_temporaries", "output", "activations", "batch", "rest")
Shares = Mapping[str, float]
"""For some of the parts, the share that is left at best after a change."""

_PART_OF = {
    **dict.fromkeys(("parameters", "gradients", "optimizer", "other"), "state"),
    **{"activations": "activations", "loss": "batch", "inputs": "batch", "workspace": "rest"},
}


class Savings:
    """A step in the steady state, at the heaviest shape and on a card without limit."""

    def __init__(self, case: Case) -> None:
        rows = np.concatenate([case.batch_table.training.rows, case.batch_table.training.worst_rows])
        row = rows[case.weights.training[rows].argmax()]
        traced, shape = case.coverage.traced_at(row), shape_at(case.coverage.shapes, row)
        memory, sizes = case.memory(None), traced.sizes.at(shape, case.scratch(-1))
        for program in [traced.trace.programs["setup"], *traced.updates()]:
            record = memory.run(traced.prepared(program), shape, sizes)
        step_peak = StepPeak(memory, record)
        outputs = {survivor.name for survivor in program.survivors if survivor.transient}
        kept = {survivor.tensor for survivor in program.survivors if survivor.transient}

        def part(key: object, held: Held) -> int:
            name = _PART_OF[held.tensor.category]
            if name == "activations" and (key in kept or getattr(key, "name", None) in outputs):
                name = "output"
            elif isinstance(key, int) and held.tensor.category == "optimizer":
                name = "optimizer_temporaries"
            return PARTS.index(name)

        changes = np.zeros((len(step_peak.changes) + 1, len(PARTS)))
        for resident, held in step_peak.before.items():
            changes[0, part(resident, held)] += held.bytes
        for index, (key, held, sign) in enumerate(step_peak.changes, 1):
            changes[index, part(key, held)] = sign * held.bytes
        self._bytes = np.cumsum(changes, 0)
        self.batch_size = shape["batch"]

    def peak(self, *changes: Shares) -> float:
        shares = np.prod([[change.get(name, 1) for name in PARTS] for change in ({}, *changes)], 0)
        return float((self._bytes @ shares).max())

    def most(self, part: str) -> float:
        return float(self._bytes[:, PARTS.index(part)].max())
