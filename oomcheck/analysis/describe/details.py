"""Works out the details of a result: where the memory of the worst step goes, and how it moves over the run."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from oomcheck.analysis.case import Case
from oomcheck.analysis.describe.fields import worst_step
from oomcheck.analysis.describe.formula import peak_formula
from oomcheck.analysis.describe.run_timeline import MOST_POINTS, card_timeline, run_timeline
from oomcheck.analysis.describe.snapshot import snapshot
from oomcheck.analysis.replay.sequence import Stage
from oomcheck.analysis.replay.step_peak import Held, StepPeak, buffers
from oomcheck.analysis.workload import AnyWorkload
from oomcheck.result.details import Details, Histogram, ModuleMemory, StepTimeline
from oomcheck.trace.labels import Category, Phase

LARGEST_TENSORS = 30
BINS = 50
_CATEGORIES = [category.value for category in Category]


def explain(case: Case[AnyWorkload]) -> Details:
    assert case.reported.peak
    step_peak, kind = worst_step(case), case.reported.peak[0].kind
    unit = "batch" if case.workload.loop else "sample"
    return Details(
        module_tree=_tree(
            [],
            [(held.tensor.module.split(".") if held.tensor.module else [], held) for held in step_peak.alive],
            case.run.traces[0].trace.module_parameters,
        ),
        largest_tensors=buffers(step_peak.alive, LARGEST_TENSORS),
        formula=None
        if kind is Stage.SETUP
        else peak_formula(step_peak, case.workload.scratch(), evaluation=kind is Stage.EVALUATION),
        run_timeline=run_timeline(case),
        card_timeline=card_timeline(case),
        step_timeline=_step_timeline(step_peak),
        histograms=[_histogram(name, lengths, unit) for name, lengths in case.workload.lengths.items()],
        snapshot=snapshot(case),
    )


def _tree(path: list[str], tensors: list[tuple[list[str], Held]], counts: Mapping[str, int]) -> ModuleMemory:
    """The bytes of the module at `path` and of those below it. `counts` has the parameters of each module."""
    sums: Counter[str] = Counter()
    below = defaultdict(list)
    for parts, held in tensors:
        sums[held.tensor.category] += held.bytes
        if len(parts) > len(path):
            below[parts[len(path)]].append((parts, held))
    children = sorted(
        (_tree([*path, name], group, counts) for name, group in below.items()), key=lambda child: -child.bytes
    )
    breakdown = {category: sums[category] for category in _CATEGORIES if sums[category]}
    return ModuleMemory(
        path[-1] if path else "", ".".join(path), sums.total(), breakdown, children, counts.get(".".join(path), 0)
    )


def _step_timeline(step_peak: StepPeak) -> StepTimeline:
    """The live bytes of each category through a step, thinned so that the highest points stay."""
    changes = np.zeros((len(step_peak.changes) + 1, len(_CATEGORIES)), object)
    for held in step_peak.before.values():
        changes[0, _CATEGORIES.index(held.tensor.category)] += held.bytes
    phases = [next((change.held.tensor.phase for change in step_peak.changes if change.sign > 0), Phase.SETUP)]
    for index, (_, held, sign) in enumerate(step_peak.changes, 1):
        changes[index, _CATEGORIES.index(held.tensor.category)] = sign * held.bytes
        phases.append(held.tensor.phase if sign > 0 else phases[-1])
    alive = np.cumsum(changes, 0)
    totals, width = alive.sum(1), -(-len(alive) // MOST_POINTS)
    highest = (start + int(totals[start : start + width].argmax()) for start in range(0, len(alive), width))
    events = sorted({0, *highest, len(alive) - 1})
    categories = {category: alive[events, column].tolist() for column, category in enumerate(_CATEGORIES)}
    return StepTimeline(events, [phases[event].value for event in events], categories)


def _histogram(dim: str, lengths: np.ndarray, unit: str) -> Histogram:
    low, span = int(lengths.min()), int(np.ptp(lengths)) + 1
    width = -(-span // BINS)
    counts = np.bincount((lengths - low) // width).tolist()
    return Histogram(dim, [low + width * index for index in range(len(counts) + 1)], counts, unit)
