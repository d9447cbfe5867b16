"""A job's events as oomcheck's tracer predicts them, at the batches that the real run forms."""

import contextlib
from collections import defaultdict
from itertools import count

from oomcheck.config import load_config
from oomcheck.gpus import other_ranks_of, resolve_gpu
from oomcheck.trace.evaluate import Expressions
from oomcheck.trace.format import Action, Certainty, Program, Trace
from oomcheck.trace.schedule import StepKind, training_kind
from oomcheck.trace.symbols import Shape
from tools.mockcuda.history import Event
from tools.reference.real.batches import Sizes, evaluation_batches, training_epochs
from tools.reference.real.case import Case
from tools.reference.sequences import Parts


class Unroller:
    """Turns programs into events. Sizes that are estimates are left out, since the mock GPU has none."""

    def __init__(self) -> None:
        self._numbers = count()
        self._survivors: dict[str, list[Event]] = defaultdict(list)

    def events(self, trace: Trace, program: Program, shape: Shape) -> list[Event]:
        sizes = Expressions(trace.nodes, [tensor.size for tensor in program.tensors]).at(shape)
        made: dict[int, Event] = {}
        events = []
        for action, operand in program.events:
            if action == Action.ALLOCATE:
                tensor = program.tensors[operand]
                size = sizes[operand] if tensor.certainty == Certainty.EXACT else 0
                operator = f"{tensor.operator} [{tensor.phase} {tensor.dtype} {tensor.module}]"
                made[operand] = Event(next(self._numbers), size, tensor.stream, operator, tensor.line)
                events.append(made[operand])
            elif action == Action.FREE:
                events.append(made[operand]._replace(size=-made[operand].size))
            elif action == Action.FREE_EARLIER and (named := self._survivors[program.earlier[operand]]):
                oldest = named.pop(0)
                events.append(oldest._replace(size=-oldest.size))
        for index, name, _ in program.survivors:
            self._survivors[name].append(made[index])
        return [event for event in events if event.size]


class Prediction:
    """Traces in this process, which leaves torch patched."""

    def __init__(self, case: Case, *, symbolic: bool = True) -> None:
        self.case, self.symbolic = case, symbolic
        with contextlib.chdir(case.folder):
            self.settings = load_config(case.config).settings
        self.gpu = resolve_gpu(self.settings.gpu, other_ranks_of(self.settings.distributed))
        self.traces: list[Trace] = []
        self._unroller = Unroller()

    def parts(self) -> Parts:
        training, parts, updates, steps = self.settings.training, [], 0, 0
        for batches in training_epochs(self.case):
            for number, sizes in enumerate(batches, 1):
                shape = shape_of(sizes)
                trace, place = self._trace_at(shape), (number - 1) % training.gradient_accumulation
                if not parts:
                    parts.append(("setup", self._unroller.events(trace, trace.program(StepKind.SETUP), shape)))
                update = place == training.gradient_accumulation - 1
                program = trace.program(training_kind(fresh=not place, update=update), updates)
                parts.append((f"step {number}", self._unroller.events(trace, program, shape)))
                updates, steps = updates + update, steps + 1
                last, evaluation = steps == training.max_steps, self.settings.evaluation
                if evaluation and (
                    not steps % evaluation.every if evaluation.every else last or number == len(batches)
                ):
                    parts.append(("evaluation", self._evaluation()))
                if last:
                    return parts
        return parts

    def _evaluation(self) -> list[Event]:
        events: list[Event] = []
        kept: dict[str, int] = defaultdict(int)
        for number, sizes in enumerate(evaluation_batches(self.case)):
            kept["kept.rows"] += len(sizes["batch"])
            kept.update({f"kept.{name}": max(kept[f"kept.{name}"], *lengths) for name, lengths in sizes.items()})
            trace, shape = self._trace_at(shape_of(sizes)), {**shape_of(sizes), **kept}
            events += self._unroller.events(
                trace, trace.program(StepKind.NEXT_EVALUATION if number else StepKind.FIRST_EVALUATION), shape
            )
        return events + self._unroller.events(trace, trace.program(StepKind.END_OF_EVALUATION), shape)

    def _trace_at(self, shape: Shape) -> Trace:
        from oomcheck.model_script.traced import trace_job

        for trace in self.traces:
            if all(Expressions(trace.nodes, trace.guards).at(shape)):
                return trace
        self.traces.append(trace_job(self.settings, self.gpu, shape, symbolic=self.symbolic))
        return self.traces[-1]


def shape_of(sizes: Sizes) -> dict[str, int]:
    shape = {"batch": len(sizes["batch"])}
    for name, lengths in sizes.items():
        if name != "batch":
            longest = max(lengths)
            shape |= {name: longest, f"{name}.total": sum(lengths), f"{name}.padded": int(min(lengths) < longest)}
    return shape
