"""The different sizes in a trace, and what a replay makes of those that are not known exactly."""

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from oomcheck.trace.evaluate import Columns, Expressions
from oomcheck.trace.format import Allocation, Certainty, Trace
from oomcheck.trace.symbols import Shape


class Lean(Enum):
    """Which end of cuDNN's estimated sizes a replay takes."""

    LOW = auto()
    """None of the workspaces that cuDNN can do without."""
    EXPECTED = auto()
    HIGH = auto()
    """The high end of each estimate."""


class Scratch(NamedTuple):
    """How to take the sizes that only cuDNN knows."""

    scale: float
    lean: Lean = Lean.EXPECTED

    def factor(self, certainty: int, spread: float) -> float:
        """What a size of this certainty is multiplied by."""
        if certainty == Certainty.EXACT:
            return 1
        if certainty == Certainty.ESTIMATE:
            return self.scale * spread if self.lean is Lean.HIGH else self.scale
        return 0 if self.lean is Lean.LOW else self.scale


class SizeSlots:
    """The distinct sizes of a trace. Tensors with the same size node, certainty and spread share a slot."""

    def __init__(self, trace: Trace) -> None:
        tensors = (tensor for program in trace.programs for tensor in program.tensors)
        self.kinds = list(dict.fromkeys((tensor.size, tensor.certainty, tensor.spread) for tensor in tensors))
        self._slots = {kind: slot for slot, kind in enumerate(self.kinds)}
        self._inexact = [(slot, kind[1:]) for slot, kind in enumerate(self.kinds) if kind[1] != Certainty.EXACT]
        self.expressions = Expressions(trace.nodes, [node for node, _, _ in self.kinds])
        self.certainties = {certainty for _, certainty, _ in self.kinds}
        self.spread = max((spread for _, certainty, spread in self.kinds if certainty == Certainty.ESTIMATE), default=1)

    def slots(self, tensors: list[Allocation]) -> list[int]:
        return [self._slots[tensor.size, tensor.certainty, tensor.spread] for tensor in tensors]

    def at(self, shape: Shape, scratch: Scratch) -> list[int]:
        """The bytes of each slot at one shape."""
        sizes = [max(size, 0) for size in self.expressions.at(shape)]
        for slot, kind in self._inexact:
            sizes[slot] = math.ceil(sizes[slot] * scratch.factor(*kind))
        return sizes

    def over(self, columns: Columns, scratch: Scratch) -> np.ndarray:
        """`at` for many shapes: a row for each slot and a column for each shape."""
        factors = np.array([scratch.factor(*kind[1:]) for kind in self.kinds], float)
        return np.asarray(np.ceil(np.maximum(self.expressions.over(columns), 0) * factors[:, None]))

    def weights(self, scratch: Scratch, *, elastic: bool) -> np.ndarray:
        """What each slot counts for in a bound. Benchmark trials take what there is, so they never count."""
        counted = (Certainty.EXACT, Certainty.ESTIMATE, *([Certainty.ELASTIC] if elastic else []))
        return np.array([scratch.factor(*kind[1:]) if kind[1] in counted else 0 for kind in self.kinds], float)

    def blocks_over(self, columns: Columns, weights: np.ndarray) -> np.ndarray:
        """The smallest block that each slot can take at each shape."""
        return np.asarray(np.ceil(np.maximum(self.expressions.over(columns), 0) * weights[:, None] / 512) * 512)
