"""The worst step split by what each remedy could shrink, to tell beforehand which ones are not worth a trace."""

from collections.abc import Mapping, Sequence

import numpy as np

from oomcheck.analysis.case import Case
from oomcheck.analysis.replay.prepared_trace import PreparedProgram
from oomcheck.analysis.replay.size_slots import Lean
from oomcheck.analysis.replay.step_peak import Held, StepPeak
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.trace.labels import Category
from oomcheck.trace.symbols import Shape

PARTS = ("state", "optimizer_temporaries", "output", "activations", "batch", "rest")
Shares = Mapping[str, float]
"""For some of the parts, the share that is left at best after a change."""

_PART_OF = {
    **dict.fromkeys((Category.PARAMETERS, Category.GRADIENTS, Category.OPTIMIZER, Category.OTHER), "state"),
    **{
        Category.ACTIVATIONS: "activations",
        Category.KV_CACHE: "batch",
        Category.LOSS: "batch",
        Category.INPUTS: "batch",
        Category.WORKSPACE: "rest",
    },
}


class Savings:
    """The live bytes of each part through one step in the steady state, on a card without limit."""

    def __init__(self, case: Case[AnyWorkload], steps: Sequence[tuple[PreparedProgram, Shape]]) -> None:
        """The last of `steps` is the step in the steady state, and the others lead up to it."""
        memory = case.memory(None)
        for prepared, shape in steps:
            record = memory.run(prepared, shape, prepared.traced.sizes.at(shape, case.workload.scratch(Lean.LOW)))
        program = prepared.program
        step_peak = StepPeak(memory, record)
        outputs = {survivor.name for survivor in program.survivors if survivor.transient}
        kept = {survivor.tensor for survivor in program.survivors if survivor.transient}

        def part(key: object, held: Held) -> int:
            name = _PART_OF[held.tensor.category]
            if name == "activations" and (key in kept or getattr(key, "name", None) in outputs):
                name = "output"
            elif isinstance(key, int) and held.tensor.category is Category.OPTIMIZER:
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
        """The lowest peak that these changes could give together."""
        shares = np.prod([[change.get(name, 1) for name in PARTS] for change in ({}, *changes)], 0)
        return float((self._bytes @ shares).max())

    def most(self, part: str) -> float:
        """The most bytes that a part holds at any moment of the step."""
        return float(self._bytes[:, PARTS.index(part)].max())
