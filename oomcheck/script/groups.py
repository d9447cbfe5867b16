"""Sorts traced steps into groups whose members can stand in for one another, and finds the shapes that none covers."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from oomcheck.meta.recorder import made_in
from oomcheck.meta.symbolic.algebra import Algebra, NodeTable
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.script.feeds import Feed
from oomcheck.script.timeline import SMALL, Stretch, TracedStep, steps_in
from oomcheck.trace import stand_ins
from oomcheck.trace.evaluate import Expressions, distinct
from oomcheck.trace.format import Action
from oomcheck.trace.labels import Category
from oomcheck.trace.stand_ins import UNCOVERED, Candidate
from oomcheck.trace.symbols import BATCH, CONTENT, dims_of
from oomcheck.tracing.assemble import kind_of


def successors(steps: Sequence[TracedStep]) -> dict[int, int]:
    """For each step's program, that of the next training step, or of the next batch of the same evaluation."""
    found, training = {}, None
    for before, step in zip([None, *steps], steps, strict=False):
        if step.backward:
            if training:
                found[training.program] = step.program
            training = step
        elif before and not before.backward and before.feed is step.feed:
            found[before.program] = step.program
    return found


def _lasting_change(step: TracedStep, following: dict[int, int]) -> frozenset[tuple[str, int]]:
    """What a step adds to or takes from memory, but for what each step leaves only for the next one to free."""
    change = Counter[str]()
    for action, allocation in step.events:
        if (
            action != Action.EMPTY_CACHE
            and allocation.made_in != allocation.freed_in
            and hint(allocation.request.size) > SMALL
        ) and following.get(allocation.made_in, -1) != allocation.freed_in:
            change[kind_of(allocation)] += 1 if action == Action.ALLOCATE else -1
    return frozenset(pair for pair in change.items() if pair[1])


def _role(step: TracedStep, stretch: Stretch) -> Hashable:
    """Steps with one role do the same work, whatever their batch."""
    loader = step.feed.loader.number if step.feed else None
    frequent = step.hits if stretch.units_in_cycle > 1 else set()
    return stretch.regime, loader, step.backward, step.phase, step.updates, frozenset(frequent)


def group_steps(steps: Sequence[TracedStep]) -> list[list[TracedStep]]:
    """Each group starts with the steps of templates.

    Rare steps, and those of a loop that is warming up, are in none.
    """
    following = successors(steps)
    groups: dict[Hashable, list[TracedStep]] = defaultdict(list)
    usual: dict[Hashable, set[frozenset[tuple[str, int]]]] = defaultdict(set)
    for stretch in dict.fromkeys(step.stretch for step in steps if step.stretch):
        for step in steps_in(stretch.template.entries) if stretch.template else ():
            if step.stretch is stretch:
                groups[_role(step, stretch)].append(step)
                usual[_role(step, stretch)].add(_lasting_change(step, following))
    for step in steps:
        role = _role(step, step.stretch) if step.stretch else None
        if (
            role in groups
            and not step.special
            and step not in groups[role]
            and _lasting_change(step, following) in usual[role]
        ):
            groups[role].append(step)
    return list(groups.values())


def write_guards(step: TracedStep, algebra: Algebra, table: NodeTable) -> list[int]:
    """The conditions under which a step holds, in the names of its dims. A dim that had no symbol is pinned."""
    if step.fed is None:
        return []
    symbols, example = step.fed.symbols, step.fed.example
    table.rename(symbols)
    met_here = set(step.guards)
    guards = [
        table.index(condition) if truth else table.node("not", table.index(condition))
        for condition, truth in algebra.guards.items()
        if condition.symbols <= symbols.keys() or (condition in met_here and condition.symbols & symbols.keys())
    ]
    fixed = [name for name in (BATCH, *dims_of(example)) if name not in symbols.values()]
    return guards + [table.node("eq", table.node("symbol", name), table.index(example[name])) for name in fixed]


def reads_content(step: TracedStep) -> bool:
    """A batch with plain sizes has real values, and nothing notes when they are read."""
    return step.reads_content or (step.fed is not None and not step.fed.symbols)


def next_wanted(feed: Feed, group: Sequence[TracedStep], algebra: Algebra, asked: set[int]) -> int | None:
    """The row of the survey whose trace would help most: one that nothing covers, or else one that is much
    rounded up.
    """
    table, shapes = NodeTable(), feed.epoch.shapes
    guards = [write_guards(step, algebra, table) for step in group]
    candidates = [
        Candidate(step.fed.example, Expressions(table.nodes, own), reads_content(step))
        for step, own in zip(group, guards, strict=True)
        if step.fed
    ]
    if not any(each.reads_content for each in candidates):
        shapes = {**shapes, CONTENT: np.zeros_like(shapes[CONTENT])}
    different, index = distinct(shapes)
    choice, weights = stand_ins.choose(candidates, different), stand_ins.weight(shapes)
    # The last batch will be fed in its own place.
    open_rows = ~choice.holds[index] & ~np.isin(index, index[list(asked)])
    open_rows[feed.epoch.listed - 1] &= feed.remaining <= 0
    rows, chosen = np.flatnonzero(open_rows), choice.candidate[index]
    if not len(rows):
        return None
    if len(uncovered := rows[chosen[rows] == UNCOVERED]):
        return int(uncovered[weights[uncovered].argmax()])
    own = stand_ins.weight({name: np.array([each.example[name] for each in candidates]) for name in shapes})
    worst = rows[chosen[rows] == np.bincount(chosen[rows], own[chosen[rows]] - weights[rows] + 1).argmax()]
    return int(worst[np.argsort(weights[worst])[len(worst) * 2 // 3]])


def keeps_for_each_shape(steps: Sequence[TracedStep], least: int) -> str | None:
    """The line of an allocation that is made anew for each shape and never freed, as a cache of masks is."""
    sizes: dict[str, dict[Hashable, int]] = defaultdict(dict)
    for step in (step for step in steps if step.fed):
        for allocation in made_in(step.events):
            kept = allocation.freed_in is None and allocation.category is not Category.OPTIMIZER
            if kept and hint(allocation.request.size) > least and allocation.site.line:
                shape = tuple(step.fed.example.values()) if step.fed else ()
                sizes[allocation.site.line].setdefault(shape, hint(allocation.request.size))
    return next((line for line, by_shape in sizes.items() if len(set(by_shape.values())) > 2), None)
