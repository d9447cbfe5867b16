"""The traced steps of a script, each as a trace of its own, and the one that serves for any batch of its run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from oomcheck.analysis.replay.estimated_trace import EstimatedTrace
from oomcheck.analysis.replay.peak_estimate import PeakEstimate
from oomcheck.analysis.replay.prepared_trace import PreparedProgram
from oomcheck.analysis.replay.size_slots import Lean, Scratch
from oomcheck.trace import stand_ins
from oomcheck.trace.evaluate import Columns, Expressions, as_columns, distinct, shape_at
from oomcheck.trace.format import Trace
from oomcheck.trace.schedule import TRAINING_KINDS, Step
from oomcheck.trace.script import NONE, ScriptStep
from oomcheck.trace.stand_ins import Candidate
from oomcheck.trace.symbols import BATCH, Shape, dims_of, symbol_value


class StepTrace(EstimatedTrace):
    def __init__(self, whole: Trace, index: int) -> None:
        assert whole.script
        self.about: ScriptStep = whole.script.steps[index]
        self.kind = whole.schedule[index].kind
        own = {"guards": self.about.guards, "example": self.about.example, "programs": [whole.programs[index]]}
        super().__init__(replace(whole, **own, schedule=[Step(self.kind, 0)], script=None))  # type: ignore[arg-type]

    @property
    def trains(self) -> bool:
        return self.kind in TRAINING_KINDS

    @cached_property
    def program(self) -> PreparedProgram:
        return self.step(self.kind)

    @cached_property
    def candidate(self) -> Candidate:
        return Candidate(self.about.example, Expressions(self.trace.nodes, self.trace.guards), self.about.reads_content)

    def peaks_over(self, columns: Columns, scratch: Scratch, *, elastic: bool, evaluation: bool = False) -> np.ndarray:
        """What earlier steps left is taken to be what it was when this one was traced."""
        return np.asarray(self._own_peaks(columns, scratch, elastic) + self._left_by_earlier)

    def _own_peaks(self, columns: Columns, scratch: Scratch, elastic: bool) -> np.ndarray:
        used = {BATCH, *self.sizes.expressions.symbols.values()}
        if not self.sizes.kinds:
            return np.zeros(len(columns[BATCH]))
        shapes, rows = distinct({name: symbol_value(columns, name) for name in sorted(used)})
        return np.take(self._estimate.peaks(shapes, self.sizes.weights(scratch, elastic=elastic)), rows)

    @cached_property
    def _estimate(self) -> PeakEstimate:
        return PeakEstimate(self, [], [self.program])

    @cached_property
    def _left_by_earlier(self) -> float:
        return float(
            self.about.peak - self._own_peaks(as_columns([self.about.example]), Scratch(1, Lean.LOW), False)[0]
        )


class StandIns:
    """For one set of tables of shapes: the surveys' own, or those at another batch size."""

    def __init__(self, steps: Sequence[StepTrace], tables: Sequence[Columns]) -> None:
        self._steps, self._tables = steps, tables
        self._groups: dict[int, list[StepTrace]] = defaultdict(list)
        for step in sorted(steps, key=lambda step: not step.about.is_template):
            self._groups[step.about.group].append(step)
        self._choices: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}
        self.rounded = self.beyond = False
        """Whether some batch was rounded up, and whether one was larger than a trace that holds for no other."""

    def of(self, step: StepTrace, survey: int, row: int, *, in_place: bool) -> tuple[StepTrace, Shape]:
        """The step that serves for a row of a table, and the shape to replay it at.

        `in_place` prefers `step` itself.
        """
        if survey == NONE:
            return step, step.about.example
        shape = shape_at(self._tables[survey], row)
        if shape == step.about.example and in_place:
            return step, shape
        if step.about.group != NONE and not (in_place and step.candidate.holds(as_columns([shape]))[0]):
            chosen, holds = self._choice(step.about.group, survey)
            step = self._groups[step.about.group][max(chosen[row], 0)]
            if holds[row]:
                return step, shape
        elif step.candidate.holds(as_columns([shape]))[0]:
            return step, shape
        if not step.about.exact:  # the guards that are left only choose among kernels, as by alignment
            return step, shape
        self.rounded = True
        self.beyond |= any(shape[name] > step.about.example[name] for name in (BATCH, *dims_of(shape)))
        return step, step.about.example

    def peaks(self, step: StepTrace, survey: int, rows: np.ndarray, more: Columns, scratch: Scratch) -> np.ndarray:
        """The estimated peak of the step's stand-in at each of these rows."""
        examples = {name: np.full(len(rows), value) for name, value in step.about.example.items()}
        if survey == NONE or step.about.group == NONE:
            return step.peaks_over({**examples, **more}, scratch, elastic=False)
        chosen, holds = (each[rows] for each in self._choice(step.about.group, survey))
        peaks = np.zeros(len(rows))
        for index in np.unique(chosen).tolist():
            member, at = self._groups[step.about.group][max(index, 0)], np.flatnonzero(chosen == index)
            own = holds[at] | (not member.about.exact)
            shapes = {
                name: np.where(own, column[rows[at]], member.about.example[name])
                for name, column in self._tables[survey].items()
            }
            peaks[at] = member.peaks_over(
                {**shapes, **{name: column[at] for name, column in more.items()}}, scratch, elastic=False
            )
        return peaks

    def _choice(self, group: int, survey: int) -> tuple[np.ndarray, np.ndarray]:
        if (group, survey) not in self._choices:
            shapes, index = distinct(self._tables[survey])
            chosen, holds = stand_ins.choose([each.candidate for each in self._groups[group]], shapes)
            self._choices[group, survey] = chosen[index], holds[index]
        return self._choices[group, survey]
